"""Small results kept in a cache entry, so that a warm run needs no PyTorch."""

import contextlib
import io
import json
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from pydantic import TypeAdapter

from qualify.cache.cache import size_of
from qualify.cache.digest import digest
from qualify.portable.arrays import Arrays
from qualify.portable.files import write_atomic

T = TypeVar("T")

MOST_RESULT_BYTES = 16 << 20
MOST_ENTRY_BYTES = 512 << 20


class Memo:
    def __init__(
        self, folder: Path, fresh: bool, before_write: Callable[[], None] = lambda: None
    ) -> None:
        self._before_write = before_write
        self.folder = folder
        self._fresh = fresh
        self._writer = uuid.uuid4().hex  # A fresh run reads only what it wrote.
        self.has_reused = False  # Whether it has given out an earlier run's result.
        self._room = MOST_ENTRY_BYTES - size_of(folder)

    def value(self, key: Any, kind: type[T], compute: Callable[[], T]) -> T:
        """A typed value, as it reads back whether or not it was cached."""
        codec = TypeAdapter(kind)
        data, _ = self.arrays(key, lambda: (json.dumps(codec.dump_python(compute())), {}))
        return codec.validate_python(json.loads(data))

    def holds(self, key: Any) -> bool:
        return not self._fresh and (self.folder / f"{digest(key)}.npz").is_file()

    def arrays(self, key: Any, compute: Callable[[], tuple[Any, Arrays]]) -> tuple[Any, Arrays]:
        name = digest(key)
        path = self.folder / f"{name}.npz"
        # The archive's checksums turn any damage into an exception, and so into a miss.
        with contextlib.suppress(Exception), open(path, "rb") as file, np.load(file) as archive:
            stored, writer, data, names = json.loads(archive["header"].tobytes())
            if stored == name and (writer == self._writer or not self._fresh):
                self.has_reused |= writer != self._writer
                return data, {key: archive[f"arr_{at}"] for at, key in enumerate(names)}
        data, arrays = compute()
        size = sum(array.nbytes for array in arrays.values())
        if not size or size <= min(MOST_RESULT_BYTES, self._room):
            stream = io.BytesIO()
            header = json.dumps([name, self._writer, data, list(arrays)]).encode()
            np.savez(stream, *arrays.values(), header=np.frombuffer(header, np.uint8))
            with contextlib.suppress(OSError):  # A full disk costs only time here.
                self._before_write()
                write_atomic(path, stream.getvalue())
                self._room -= size
        return data, arrays
