"""The replay's options, which `replay.pyz` and `qualify replay` share."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import NamedTuple

from ..modules import MODULES


class Options(NamedTuple):
    """Each is None, or False, where the bundle decides."""

    runtime: str | None = None
    engine: Path | None = None
    provider: str | None = None
    tf32: bool = False
    module: str | None = None

    def as_arguments(self) -> list[str]:
        """The command line that gives these options."""
        given = {key: value for key, value in self._asdict().items() if value}
        return [f"--{key}" if value is True else f"--{key}={value}" for key, value in given.items()]


def add_options(parser: argparse.ArgumentParser) -> None:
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
    """The options that were given. A mistake in them ends the program with its usage."""
    options = Options(*(getattr(args, key) for key in Options._fields))
    if options.engine and not options.engine.exists():
        parser.error(f"--engine: {options.engine} is not a file or a folder")
    if not (options.engine or options.runtime == "tensorrt"):
        return options
    if options.runtime == "onnxruntime" or options.provider in ("cuda", "cpu"):
        parser.error("--engine and --runtime tensorrt use neither onnxruntime nor another provider")
    return options._replace(runtime="tensorrt", provider="tensorrt")
