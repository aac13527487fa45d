"""Small results kept in a cache entry, so that a warm run needs no PyTorch.

Each result is one .npz file, named by the digest of its key. It holds the result's arrays, and a
JSON header: that digest, the id of the `Memo` that wrote it, the other data, and the arrays' names.
"""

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
from qualify.portable.logs import giving_up, log_giving_up

T = TypeVar("T")

# Arrays beyond these sizes are computed again, so that one model cannot fill the cache.
MOST_RESULT_BYTES = 16 << 20
MOST_ENTRY_BYTES = 512 << 20


class Memo:
    """Computes each result once, and keeps it in `folder`. A key is anything that `digest` takes.

    With `fresh`, it reads back only what it has written itself. `before_write` is called before
    each result is stored.
    """

    def __init__(
        self, folder: Path, fresh: bool, before_write: Callable[[], None] = lambda: None
    ) -> None:
        self._before_write = before_write
        self.folder = folder
        self._fresh = fresh
        self._writer = uuid.uuid4().hex
        self.has_reused = False  # Whether it has given out an earlier run's result.
        self._room = MOST_ENTRY_BYTES - size_of(folder)

    def value(self, key: Any, kind: type[T], compute: Callable[[], T]) -> T:
        """Return the cached result of `compute`, which has the type `kind`.

        A new result goes through JSON too, so that a cold run and a warm one see the same value.
        """
        codec = TypeAdapter(kind)

        def compute_as_json() -> tuple[str, Arrays]:
            return json.dumps(codec.dump_python(compute())), {}

        text, _ = self.arrays(key, compute_as_json)
        return codec.validate_python(json.loads(text))

    def holds(self, key: Any) -> bool:
        """Return whether a result is stored under the key. In a fresh run, none counts."""
        return not self._fresh and self._path_of(digest(key)).is_file()

    def arrays(self, key: Any, compute: Callable[[], tuple[Any, Arrays]]) -> tuple[Any, Arrays]:
        """Return the cached result of `compute`, which is JSON data and arrays by name."""
        name = digest(key)
        cached = self._read(name)
        if cached is not None:
            return cached
        data, arrays = compute()
        self._write(name, data, arrays)
        return data, arrays

    def _path_of(self, name: str) -> Path:
        return self.folder / f"{name}.npz"

    def _read(self, name: str) -> tuple[Any, Arrays] | None:
        """Return the result with this digest, or None if there is none that may be used."""
        try:
            with open(self._path_of(name), "rb") as file, np.load(file) as archive:
                stored_name, writer, data, array_names = json.loads(archive["header"].tobytes())
                is_from_earlier_run = writer != self._writer
                if stored_name != name or (is_from_earlier_run and self._fresh):
                    return None
                if is_from_earlier_run:
                    self.has_reused = True
                arrays = {key: archive[f"arr_{index}"] for index, key in enumerate(array_names)}
                return data, arrays
        except FileNotFoundError:  # It has not been computed yet.
            return None
        except Exception as error:  # The archive's checksums turn any damage into an exception.
            log_giving_up("reading a cached result", error)
            return None

    def _write(self, name: str, data: Any, arrays: Arrays) -> None:
        """Store a result under this digest, unless its arrays are too large."""
        size = sum(array.nbytes for array in arrays.values())
        if size and size > min(MOST_RESULT_BYTES, self._room):
            return
        stream = io.BytesIO()
        header = json.dumps([name, self._writer, data, list(arrays)]).encode()
        np.savez(stream, *arrays.values(), header=np.frombuffer(header, np.uint8))
        with giving_up("caching a result", OSError):  # A full disk costs only time here.
            self._before_write()
            write_atomic(self._path_of(name), stream.getvalue())
            self._room -= size
