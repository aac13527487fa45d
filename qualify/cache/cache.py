"""A folder of entries named by content. The least recently used go first, never one in use."""

import contextlib
import os
import re
import shutil
import uuid
from pathlib import Path

from filelock import FileLock, Timeout

from qualify.errors import ConfigError

DEFAULT_LIMIT_GB = 20.0
_ENTRY = re.compile(r"(export|outputs|reference|usage)-[0-9a-f]{32}")


class Cache:
    def __init__(self) -> None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "qualify")
        self.root = Path(os.environ.get("QUALIFY_CACHE") or home).expanduser().absolute()
        limit = os.environ.get("QUALIFY_CACHE_GB") or str(DEFAULT_LIMIT_GB)
        if not re.fullmatch(r"(\d+\.?\d*|\.\d+)(e-?\d+)?", limit):
            raise ConfigError(f"QUALIFY_CACHE_GB must be a number of gigabytes, not {limit!r}.")
        self.limit = float(limit) * 1e9
        self._held: dict[str, FileLock] = {}

    def lock(self, name: str) -> FileLock:
        """The system frees such a lock when its process dies."""
        (self.root / "locks").mkdir(parents=True, exist_ok=True)
        return FileLock(self.root / "locks" / f"{name}.lock", thread_local=False)

    def use(self, kind: str, key: str) -> Path:
        """An entry's folder, which no process evicts until `release`."""
        folder = self.root / f"{kind}-{key}"
        if folder.name not in self._held:
            with self.lock("index"):
                (folder / "users").mkdir(parents=True, exist_ok=True)
                self._in_use(folder)
                lock = FileLock(folder / "users" / uuid.uuid4().hex, thread_local=False)
                lock.acquire()
                self._held[folder.name] = lock
                (folder / "used").touch()
        return folder

    def release(self) -> None:
        while self._held:
            self._held.popitem()[1].release()

    def evict(self) -> None:
        if not self.root.is_dir():
            return
        with contextlib.suppress(OSError), self.lock("index"):
            # The cache may have been pointed at a folder that holds other things.
            entries = [path for path in self.root.iterdir() if _ENTRY.fullmatch(path.name)]
            sizes = {entry: size_of(entry) for entry in entries}
            excess = sum(sizes.values()) - self.limit
            for entry in sorted(entries, key=_last_used):
                if excess > 0 and not self._in_use(entry):
                    shutil.rmtree(entry, ignore_errors=True)
                    excess -= sizes[entry]

    @staticmethod
    def _in_use(entry: Path) -> bool:
        """Also clears the marks that finished or killed processes left."""
        busy = False
        for mark in entry.glob("users/*"):
            try:
                with FileLock(mark, timeout=0):
                    pass
                mark.unlink(missing_ok=True)
            except Timeout:
                busy = True
        return busy


def size_of(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):  # Another process may be writing here.
                total += os.lstat(os.path.join(parent, name)).st_size
    return total


def _last_used(entry: Path) -> float:
    return (entry / "used").stat().st_mtime if (entry / "used").exists() else 0.0
