"""Builds a TensorRT engine from an ONNX file, with TensorRT's Python API.

This has run against TensorRT-RTX on a CPU and against a test double, never on a Jetson.
"""

from __future__ import annotations

import threading
import time
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Callable, Iterator

from .build import BOUNDS, Build, Flags, Profile, release
from .cuda import Gpu
from .runner import RuntimeFault
from .shape_ranges import shape_input_refusal
from .tensorrt_module import explained, load, require

_PROGRESS_SECONDS = 10.0
_MOST_PARSER_ERRORS = 3  # In one message.


def build_engine(model: Path, build: Build, progress: Callable[[str], None]) -> bytes:
    """Return the serialised engine of the ONNX file `model`, or raise `RuntimeFault`.

    While the build lasts, another thread calls `progress` now and then with a line for the user.
    """
    trt, logger = load()
    flags = build.flags(trt.__version__)
    Gpu().close()  # If the engine could not be run, say so before minutes of building.
    title = f"TensorRT {trt.__version__}"
    fix = "If memory ran out, free some or narrow axes; trtexec --verbose gives the whole log."
    progress(f"Building the engine with {title}, which can take minutes")
    with _reporting_progress(progress), explained(f"{title} cannot build the engine", fix):
        builder = trt.Builder(logger)
        network = require(builder.create_network(_network_flags(trt, flags)), "create_network")
        parser = trt.OnnxParser(network, logger)  # It owns the weights until the build ends.
        with explained(
            f"{title} cannot parse {model.name}",
            "Check that the entry's target is this JetPack, or export without that operator.",
        ):
            _parse(parser, model)
        config = require(builder.create_builder_config(), "create_builder_config")
        _set_flags(trt, config, flags)
        add_profile(builder, network, config, build.profile)
        if flags.pinned:
            _pin_to_fp32(trt, network, set(flags.pinned))
        built = builder.build_serialized_network(network, config)
        return bytes(require(built, "build_serialized_network"))


def _network_flags(trt: Any, flags: Flags) -> int:
    """Return the bit mask for `create_network`. Before TensorRT 10, ONNX needs EXPLICIT_BATCH."""
    if flags.strongly_typed:
        return 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    if release(trt.__version__) < (10, 0):
        return 1 << int(trt.NetworkDefinitionCreationFlag.EXPLICIT_BATCH)
    return 0


def _parse(parser: Any, model: Path) -> None:
    # By its path, so that the parser finds external weights beside it.
    if not parser.parse_from_file(str(model)):
        count = min(parser.num_errors, _MOST_PARSER_ERRORS)
        errors = [str(parser.get_error(index)) for index in range(count)]
        raise RuntimeError("; ".join(errors) or "parse_from_file returned False")


def _set_flags(trt: Any, config: Any, flags: Flags) -> None:
    if flags.fp16:
        config.set_flag(trt.BuilderFlag.FP16)
    if flags.int8:
        config.set_flag(trt.BuilderFlag.INT8)
    if flags.obey:
        config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
    if not flags.tf32:
        config.clear_flag(trt.BuilderFlag.TF32)


def add_profile(builder: Any, network: Any, config: Any, wanted: Profile) -> None:
    """Add an optimisation profile with the `wanted` shapes, if the network has dynamic inputs."""
    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    for tensor in inputs:
        if tensor.is_shape_tensor:
            raise RuntimeFault(shape_input_refusal(tensor.name))
    dynamic = [tensor.name for tensor in inputs if -1 in tuple(tensor.shape)]
    if not dynamic:
        return
    profile = require(builder.create_optimization_profile(), "create_optimization_profile")
    for name in dynamic:
        if name not in wanted:
            raise RuntimeFault(f"Input {name} is dynamic but has no range. Give it one in axes.")
        least, typical, most = [wanted[name][bound] for bound in BOUNDS]
        with explained(f"TensorRT refuses the range of {name}, {wanted[name]}", "Check axes."):
            profile.set_shape(name, least, typical, most)
    # Some releases say nothing of a bad range until now.
    with explained(f"TensorRT refuses the range of {' or '.join(dynamic)}", "Check axes."):
        require(config.add_optimization_profile(profile) >= 0, "add_optimization_profile")


def _pin_to_fp32(trt: Any, network: Any, names: set[str]) -> None:
    """Make the layers with exactly these names compute and write FP32, as trtexec does."""
    for layer_index in range(network.num_layers):
        layer = network.get_layer(layer_index)
        if layer.name not in names:
            continue
        for index in range(layer.num_outputs):
            tensor = layer.get_output(index)
            is_float = tensor.dtype in (trt.DataType.FLOAT, trt.DataType.HALF)
            # TensorRT refuses FP32 for integers and for shapes.
            if is_float and not tensor.is_shape_tensor:
                layer.precision = trt.DataType.FLOAT
                layer.set_output_type(index, trt.DataType.FLOAT)


@contextmanager
def _reporting_progress(progress: Callable[[str], None]) -> Iterator[None]:
    """Call `progress` from another thread, every few seconds, for as long as the block runs.

    TensorRT 8 has no progress monitor, but every version lets other threads run while it builds.
    """
    started = time.monotonic()
    done = threading.Event()

    def tick() -> None:
        while not done.wait(_PROGRESS_SECONDS):
            progress(f"Still building the engine after {time.monotonic() - started:.0f} s")

    ticker = threading.Thread(target=tick, daemon=True)
    ticker.start()
    try:
        yield
    finally:
        done.set()
        ticker.join()
