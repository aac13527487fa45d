"""The interface that every way of running an ONNX file offers, and the errors that it raises."""

from __future__ import annotations

from typing import Collection, Mapping, Protocol

from ..arrays import Arrays


class RuntimeFault(Exception):
    """The runtime refused to load, build or run the file."""


class MachineFault(RuntimeFault):
    """The machine lacks what the runtime needs, or was given the wrong engine.

    That says nothing about the file.
    """


class Runner(Protocol):
    """One ONNX file, loaded in some runtime."""

    description: str  # The runtime's name for messages, such as "TensorRT 10.3".

    def run(self, feed: Arrays, kept: Collection[str] = ()) -> Arrays:
        """Run the file once and return all its outputs, or raise `RuntimeFault`.

        Inputs and outputs go by the file's own names, and each input is cast to the file's dtype.
        The outputs named in `kept` may stay on the GPU, to be fed to the next call. `np.asarray`
        fetches such an output.
        """


# A runner for each *part* of a model, which is one ONNX file such as "encoder" or "decoder".
Runners = Mapping[str, Runner]
