"""The cache's folder, which several processes may share.

Each entry is a subfolder named KIND-HASH. When the cache outgrows its limit, the entries that were
used least recently are removed, but never one that is in use. A process shows that it uses an
entry by holding a lock on a file of its own in the entry's users/ folder.
"""

import os
import re
import shutil
import uuid
from pathlib import Path

from filelock import FileLock, Timeout

from qualify.errors import ConfigError
from qualify.portable.logs import giving_up

DEFAULT_LIMIT_GB = 20.0
_ENTRY = re.compile(r"(export|outputs|reference|usage)-[0-9a-f]{32}")


class Cache:
    """One process's handle on the cache. QUALIFY_CACHE and QUALIFY_CACHE_GB configure it."""

    def __init__(self) -> None:
        default_root = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "qualify")
        self.root = Path(os.environ.get("QUALIFY_CACHE") or default_root).expanduser().absolute()
        limit = os.environ.get("QUALIFY_CACHE_GB") or str(DEFAULT_LIMIT_GB)
        if not re.fullmatch(r"(\d+\.?\d*|\.\d+)(e-?\d+)?", limit):
            raise ConfigError(f"QUALIFY_CACHE_GB must be a number of gigabytes, not {limit!r}.")
        self.limit = float(limit) * 1e9  # In bytes.
        self._held: dict[str, FileLock] = {}

    def lock(self, name: str) -> FileLock:
        """Return a lock that all processes share. The system frees it if its holder dies."""
        (self.root / "locks").mkdir(parents=True, exist_ok=True)
        return FileLock(self.root / "locks" / f"{name}.lock", thread_local=False)

    def use(self, kind: str, key: str) -> Path:
        """Return an entry's folder, made if need be. No process evicts it until `release`."""
        folder = self.root / f"{kind}-{key}"
        if folder.name not in self._held:
            with self.lock("index"):
                (folder / "users").mkdir(parents=True, exist_ok=True)
                _clear_stale_users(folder)
                lock = FileLock(folder / "users" / uuid.uuid4().hex, thread_local=False)
                lock.acquire()
                self._held[folder.name] = lock
                (folder / "used").touch()
        return folder

    def release(self) -> None:
        """Let go of every entry that this handle has used."""
        while self._held:
            _, lock = self._held.popitem()
            lock.release()

    def evict(self) -> None:
        """Remove idle entries, the least recently used first, until the cache fits its limit."""
        if not self.root.is_dir():
            return
        with giving_up("shrinking the cache", OSError), self.lock("index"):
            # The cache may have been pointed at a folder that holds other things.
            entries = [path for path in self.root.iterdir() if _ENTRY.fullmatch(path.name)]
            sizes = {entry: size_of(entry) for entry in entries}
            excess = sum(sizes.values()) - self.limit
            for entry in sorted(entries, key=_last_used):
                if excess <= 0:
                    break
                live_users = _clear_stale_users(entry)
                if not live_users:
                    shutil.rmtree(entry, ignore_errors=True)
                    excess -= sizes[entry]


def _clear_stale_users(entry: Path) -> int:
    """Remove the lock files of processes that are done with the entry. Return how many are left."""
    live_users = 0
    for lock_file in entry.glob("users/*"):
        try:
            with FileLock(lock_file, timeout=0):
                pass
            lock_file.unlink(missing_ok=True)
        except Timeout:  # Its process still holds it.
            live_users += 1
    return live_users


def size_of(folder: Path) -> int:
    """Return how many bytes the files below the folder hold."""
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            try:
                total += os.lstat(os.path.join(parent, name)).st_size
            except OSError:
                continue  # Another process has just renamed or removed the file.
    return total


def _last_used(entry: Path) -> float:
    marker = entry / "used"
    return marker.stat().st_mtime if marker.exists() else 0.0
