"""What onnxruntime gave for a file, kept from run to run.

The same bytes, inputs, runtime and processor give the same outputs, so those are the key.
"""

import platform
from collections.abc import Callable, Collection
from functools import cache
from pathlib import Path
from typing import TypeVar

from qualify.cache.digest import digest
from qualify.cache.keys import own_code, versions
from qualify.cache.memo import Memo
from qualify.evidence import Reused
from qualify.portable.arrays import Arrays
from qualify.portable.logs import giving_up
from qualify.portable.runners.runner import Runner
from qualify.run import Run

T = TypeVar("T")
_ABOUT_A_PROCESSOR = ("model name", "flags", "CPU implementer", "CPU part", "Features")


@cache
def processor() -> list[str]:
    """What decides which kernels onnxruntime picks: the model and its instruction sets."""
    lines = {platform.machine(), platform.processor()}
    with giving_up("reading the processor's model", OSError):
        every = Path("/proc/cpuinfo").read_text(errors="replace").splitlines()
        lines.update(line for line in every if line.startswith(_ABOUT_A_PROCESSOR))
    return sorted(lines)


class KeptResults:
    """The cache for one way of running one model. The sign-off is told when it is used."""

    def __init__(self, hashes: dict[str, str], run: Run, *settings: object) -> None:
        """`hashes` are the model's files, and `settings` say how those are run."""
        code = own_code("graph", "candidate", "comparison", "portable/runners")
        key = digest(hashes, settings, versions(), processor(), run.threads, code)
        self._memo, self._run = Memo(run.cache.use("outputs", key), run.fresh), run
        self._has_told = False

    def arrays(self, key: object, compute: Callable[[], Arrays]) -> Arrays:
        """The arrays that are kept under `key`. If there are none, `compute` makes them."""
        _, found = self._memo.arrays(key, lambda: (None, compute()))
        self._tell()
        return found

    def value(self, key: object, kind: type[T], compute: Callable[[], T]) -> T:
        """The value of type `kind` under `key`. If there is none, `compute` makes it."""
        found = self._memo.value(key, kind, compute)
        self._tell()
        return found

    def _tell(self) -> None:
        if self._memo.has_reused and not self._has_told:
            self._has_told = True
            self._run.send(Reused())


class LazyRunner:
    """A session that is opened only when it must run. With `results`, it runs no input twice."""

    description = "onnxruntime's CPU provider"

    def __init__(
        self, session: Callable[[], Runner], results: KeptResults | None, key: str
    ) -> None:
        self._session, self._results, self._key = session, results, key

    def run(self, feed: Arrays, kept: Collection[str] = ()) -> Arrays:
        if not self._results:
            return self._session().run(feed, kept)
        return self._results.arrays([self._key, feed], lambda: self._session().run(feed))


class Sessions(dict[str, Runner]):
    """A runner for each part. `purpose` tells their results from those of other sessions."""

    def __init__(self, purpose: str, runners: dict[str, Runner]) -> None:
        super().__init__(runners)
        self.purpose = purpose
