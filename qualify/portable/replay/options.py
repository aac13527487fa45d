"""The replay's options, which `replay.pyz` and `qualify replay` share."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import NamedTuple

from ..modules import MODULES


class Options(NamedTuple):
    """The replay's command-line options. One that was not given is None or False."""

    runtime: str | None = None
    engine: Path | None = None
    provider: str | None = None
    tf32: bool = False
    module: str | None = None

    def as_arguments(self) -> list[str]:
        """Return the command-line arguments that give these options."""
        arguments = []
        for name, value in self._asdict().items():
            if value is True:
                arguments.append(f"--{name}")
            elif value:
                arguments.append(f"--{name}={value}")
        return arguments


def add_options(parser: argparse.ArgumentParser) -> None:
    """Add an argument to the parser for each field of `Options`."""
    add = parser.add_argument
    add(
        "--runtime",
        choices=("tensorrt", "onnxruntime"),
        help="default: the entry's, or what the device has",
    )
    add(
        "--engine",
        type=Path,
        metavar="FILE",
        help="judge this engine, or this folder's, and build none",
    )
    add("--provider", choices=("tensorrt", "cuda", "cpu"), help="default: the target's")
    add("--tf32", action="store_true", help="allow TF32, which is off by default")
    add(
        "--module",
        choices=MODULES,
        metavar="NAME",
        help="which module it is, where the device does not tell, as in a container",
    )


def read_options(parser: argparse.ArgumentParser, args: argparse.Namespace) -> Options:
    """Return the options that were given. A mistake in them ends the program with its usage."""
    options = Options(*(getattr(args, key) for key in Options._fields))
    if options.engine and not options.engine.exists():
        parser.error(f"--engine: {options.engine} is not a file or a folder")
    if not (options.engine or options.runtime == "tensorrt"):
        return options
    if options.runtime == "onnxruntime" or options.provider in ("cuda", "cpu"):
        parser.error("--engine and --runtime tensorrt use neither onnxruntime nor another provider")
    # Either of those options implies TensorRT throughout, whatever the bundle says.
    return options._replace(runtime="tensorrt", provider="tensorrt")
