"""The files that a task really used, and whether cached results still stand on them."""

import contextlib
import json
import os
import re
import sys
import sysconfig
import threading
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from qualify.cache.cache import Cache
from qualify.cache.digest import stamp_of
from qualify.portable.files import sha256, write_json

OWN_THREAD = "qualify"  # What a thread of this name reads is no part of any task.
_LIBRARIES = ("torch", "transformers", "tokenizers", "safetensors", "PIL", "laya", "peft", "timm")
_MAIN = ("__main__", "__mp_main__")
_OF_TESTS = re.compile(r"test_.*\.py|.*_test\.py|conftest\.py")
_IRRELEVANT = (
    *(
        f"{folder}{os.sep}"
        for folder in ("/proc", "/sys", "/dev", "/etc", Path(__file__).parents[1])
    ),
    f"{sysconfig.get_path('stdlib')}{os.sep}",
)
_MOST_HASHED_BYTES = 64 << 20  # A larger file is known by its size and times.

_opened: set[str] = set()  # For the whole process, because a module is imported only once.
_watching: list[bool] = []


def _note(event: str, arguments: tuple[Any, ...]) -> None:
    reads = event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)
    watched = reads and _watching[1:] and isinstance(arguments[0], str | os.PathLike)
    if watched and not threading.current_thread().name.startswith(OWN_THREAD):
        _opened.add(os.path.abspath(arguments[0]))


@contextlib.contextmanager
def watching() -> Iterator[None]:
    """Note the files that are read meanwhile."""
    if not _watching:
        _watching.append(True)
        sys.addaudithook(_note)
    _watching.append(True)
    try:
        yield
    finally:
        _watching.pop()


def is_installed(file: str) -> bool:
    return "site-packages" in file or "dist-packages" in file


def usage_mark() -> tuple[int, int]:
    """It changes whenever `used_files` may have, and costs nothing."""
    return len(sys.modules), len(_opened)


def used_files(task_module: str | None) -> set[str]:
    """The model libraries' modules and, for a user's task, their own modules and data."""
    files = set()
    for name, module in sys.modules.copy().items():
        file = getattr(module, "__dict__", {}).get("__file__")
        # How pytest was started is no part of a task.
        if name in _MAIN or not (isinstance(file, str) and os.path.isabs(file)):
            continue
        own = not (file.startswith(_IRRELEVANT) or _OF_TESTS.fullmatch(os.path.basename(file)))
        local = task_module and own and not is_installed(file)
        if local or name == task_module or name.partition(".")[0] in _LIBRARIES:
            files.add(file)
    read = (f for f in _opened if task_module and not f.endswith(".pyc") and os.path.isfile(f))
    return files | {f for f in read if is_installed(f) or not f.startswith(_IRRELEVANT)}


def _content(file: str) -> str:
    stamp = stamp_of(file)
    hashable = stamp and stamp[0] <= _MOST_HASHED_BYTES and os.path.isfile(file)
    return sha256(Path(file)) if hashable else str(stamp)


class Usage:
    """Results are cached under a `generation`, which ends when a file that they used changes."""

    def __init__(self, cache: Cache, key: str, loaded_from: set[str]) -> None:
        self._cache, self._path = cache, cache.use("usage", key) / "files.json"
        with cache.lock("usage"):
            self.generation, self._files = self._read()
            # A file of the user's that is new here may have taken another's place.
            strangers = any(not is_installed(file) for file in loaded_from - self._files.keys())
            if strangers or not (self.generation and all(map(self._unchanged, self._files))):
                self.generation, self._files = uuid.uuid4().hex, {}
                write_json(self._path, [self.generation, {}])
        self.add(loaded_from)

    def _read(self) -> Any:
        with contextlib.suppress(OSError, ValueError, TypeError):
            generation, files = json.loads(self._path.read_bytes())
            return str(generation), {file: (stamp, text) for file, (stamp, text) in files.items()}
        return "", {}

    def _unchanged(self, file: str) -> bool:
        stamp, content = self._files[file]
        return list(stamp_of(file)) == list(stamp) or _content(file) == content

    def add(self, files: set[str]) -> None:
        """Call it before caching what was computed from these."""
        if new := {file: (stamp_of(file), _content(file)) for file in files - self._files.keys()}:
            with self._cache.lock("usage"):
                generation, stored = self._read()
                self._files |= new
                if generation == self.generation:
                    write_json(self._path, [generation, new | stored])
