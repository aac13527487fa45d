"""What every way of running a file offers."""

from __future__ import annotations

from typing import Collection, Mapping, Protocol

from ..arrays import Arrays


class RuntimeFault(Exception):
    """The runtime refused to load, build or run the file."""


class MachineFault(RuntimeFault):
    """The machine lacks what the runtime needs, which says nothing about the file."""


class Runner(Protocol):
    description: str

    def run(self, feed: Arrays, kept: Collection[str] = ()) -> Arrays:
        """Every output, from inputs of any fitting dtype. Both go by the file's own names.

        Those that are `kept` may stay on the GPU, to be fed to the next call. `np.asarray`
        fetches one.
        """


Runners = Mapping[str, Runner]  # By part.
