"""The files that a task really used, and whether cached results still stand on them.

A user's task can import any module and read any file, so no key can list them in advance. Instead
they are noted as the task runs: modules from `sys.modules`, and data through Python's audit hook
for `open`. `Usage` stores that list, and the next run checks that none of the files has changed.
"""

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
from qualify.portable.logs import log_giving_up

OWN_THREAD = "qualify"  # What a thread of this name reads is no part of any task.
_LIBRARIES = ("torch", "transformers", "tokenizers", "safetensors", "PIL", "laya", "peft", "timm")
_MAIN_MODULES = ("__main__", "__mp_main__")
_TEST_FILE = re.compile(r"test_.*\.py|.*_test\.py|conftest\.py")
# The system's files, qualify's own and the standard library's are no part of a task.
_IRRELEVANT_FOLDERS = tuple(
    f"{folder}{os.sep}"
    for folder in (
        "/proc",
        "/sys",
        "/dev",
        "/etc",
        Path(__file__).parents[1],
        sysconfig.get_path("stdlib"),
    )
)
_MOST_HASHED_BYTES = 64 << 20  # A larger file is known by its size and times.

_opened: set[str] = set()  # For the whole process, because a module is imported only once.
_has_audit_hook = False  # Python cannot remove a hook, so one is added for good.
_watchers: list[object] = []  # One item for each `watching` block that has not ended.


def _note_opened_file(event: str, arguments: tuple[Any, ...]) -> None:
    """Add a file to `_opened` if it is opened for reading. Python calls this for every audit."""
    if event != "open" or not _watchers:
        return
    path, flags = arguments[0], arguments[2]
    if flags & (os.O_WRONLY | os.O_RDWR) or not isinstance(path, str | os.PathLike):
        return
    if not threading.current_thread().name.startswith(OWN_THREAD):
        _opened.add(os.path.abspath(path))


@contextlib.contextmanager
def watching() -> Iterator[None]:
    """Note the files that are read during the block, for `used_files`."""
    global _has_audit_hook
    if not _has_audit_hook:
        _has_audit_hook = True
        sys.addaudithook(_note_opened_file)
    _watchers.append(object())
    try:
        yield
    finally:
        _watchers.pop()


def is_installed(file: str) -> bool:
    """Return whether a path belongs to an installed package, and not to the user's project."""
    return "site-packages" in file or "dist-packages" in file


def usage_mark() -> tuple[int, int]:
    """Return a value that is cheap to get, and changes whenever `used_files` may have."""
    return len(sys.modules), len(_opened)


def used_files(task_module: str | None) -> set[str]:
    """Return the files of the model libraries' imported modules.

    If `task_module` names the module of a user's task, the user's modules and data are added.
    """
    files = _module_files(task_module)
    if task_module:
        files |= _data_files()
    return files


def _module_files(task_module: str | None) -> set[str]:
    files = set()
    for name, module in sys.modules.copy().items():
        # A lazy module would import more if it were asked for an attribute.
        file = getattr(module, "__dict__", {}).get("__file__")
        # How pytest was started is no part of a task.
        if name in _MAIN_MODULES or not (isinstance(file, str) and os.path.isabs(file)):
            continue
        is_library = name.partition(".")[0] in _LIBRARIES
        if is_library or name == task_module or (task_module and _is_users_code(file)):
            files.add(file)
    return files


def _is_users_code(file: str) -> bool:
    """Return whether a module's file is part of the user's project, and is not a test."""
    if file.startswith(_IRRELEVANT_FOLDERS) or _TEST_FILE.fullmatch(os.path.basename(file)):
        return False
    return not is_installed(file)


def _data_files() -> set[str]:
    """Return the files that were read in `watching` blocks, and may matter to a task."""
    files = set()
    for file in _opened:
        if file.endswith(".pyc") or not os.path.isfile(file):
            continue
        # site-packages may lie within the standard library's folder.
        if is_installed(file) or not file.startswith(_IRRELEVANT_FOLDERS):
            files.add(file)
    return files


def _fingerprint(file: str) -> str:
    """Return a file's hash, or its stamp if it is large or missing."""
    stamp = stamp_of(file)
    if stamp and stamp[0] <= _MOST_HASHED_BYTES and os.path.isfile(file):
        return sha256(Path(file))
    return str(stamp)


class Usage:
    """The stored list of the files that one model's cached results were computed from.

    `generation` is a random id that goes into those results' keys. It is replaced when a listed
    file has changed, and so the old results are no longer found. `loaded_from` has the files that
    this process is already known to use.
    """

    def __init__(self, cache: Cache, key: str, loaded_from: set[str]) -> None:
        self._cache = cache
        self._path = cache.use("usage", key) / "files.json"
        with cache.lock("usage"):
            self.generation, self._files = self._read()
            if not self._is_current(loaded_from):
                self.generation = uuid.uuid4().hex
                self._files = {}
                write_json(self._path, [self.generation, {}])
        self.add(loaded_from)

    def _read(self) -> Any:
        """Return the stored generation, and each listed file's stamp and fingerprint."""
        try:
            generation, files = json.loads(self._path.read_bytes())
            listed = {file: (stamp, fingerprint) for file, (stamp, fingerprint) in files.items()}
            return str(generation), listed
        except FileNotFoundError:
            pass  # This is the model's first run.
        except (OSError, ValueError, TypeError) as error:
            log_giving_up("reading the list of the files that the task used", error)
        return "", {}

    def _is_current(self, loaded_from: set[str]) -> bool:
        """Return whether the stored generation still holds."""
        # A file of the user's that is new here may have taken another's place.
        if any(not is_installed(file) for file in loaded_from - self._files.keys()):
            return False
        return bool(self.generation) and all(map(self._unchanged, self._files))

    def _unchanged(self, file: str) -> bool:
        stamp, fingerprint = self._files[file]
        return list(stamp_of(file)) == list(stamp) or _fingerprint(file) == fingerprint

    def add(self, files: set[str]) -> None:
        """Add files to the list. Call it before caching what was computed from them."""
        new = {file: (stamp_of(file), _fingerprint(file)) for file in files - self._files.keys()}
        if not new:
            return
        with self._cache.lock("usage"):
            generation, stored = self._read()
            self._files |= new
            if generation == self.generation:  # Otherwise another process has begun a new one.
                write_json(self._path, [generation, new | stored])
