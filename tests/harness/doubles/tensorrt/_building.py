"""The builder, and the reasons for which it refuses a network."""

import os
import time

import tensorrt_plan

from ._basics import (
    MAJOR,
    VERSION,
    BuilderFlag,
    Closed,
    DataType,
    NetworkDefinitionCreationFlag,
    expectation_for,
    fail,
    refusable,
    register,
    switch,
)
from ._network import INetworkDefinition


class IOptimizationProfile(Closed):
    def __init__(self):
        self._shapes = {}

    def set_shape(self, input, min, opt, max):
        ordered = all(0 <= low <= mid <= high for low, mid, high in zip(min, opt, max))
        if not ordered or not len(min) == len(opt) == len(max):
            raise RuntimeError("Shape provided for max is inconsistent with other shapes.")
        self._shapes[input] = {"min": list(min), "opt": list(opt), "max": list(max)}


class IBuilderConfig(Closed):
    def __init__(self):
        self._flags, self._profiles = {"TF32"}, []

    def set_flag(self, flag):
        expectation_for(flag, BuilderFlag)
        self._flags.add(flag.name)

    def clear_flag(self, flag):
        expectation_for(flag, BuilderFlag)
        self._flags.discard(flag.name)

    @refusable(-1)
    def add_optimization_profile(self, profile):
        self._profiles.append(profile._shapes)
        return len(self._profiles) - 1


class Builder(Closed):
    def __init__(self, logger):
        register(logger)
        if switch("no_gpu"):
            fail("CUDA initialization failure with error: 100")
            raise TypeError("pybind11::init(): factory function returned nullptr")

    @refusable(None)
    def create_network(self, flags=0):
        chosen = [flag for flag in NetworkDefinitionCreationFlag if flags >> int(flag) & 1]
        if flags != sum(1 << int(flag) for flag in chosen):
            return fail(f"Unknown network flags: {flags}", None)
        names = {flag.name for flag in chosen}
        return INetworkDefinition(
            explicit_batch=MAJOR > 8 or "EXPLICIT_BATCH" in names,
            strongly_typed=MAJOR > 10 or "STRONGLY_TYPED" in names,
        )

    @refusable(None)
    def create_builder_config(self):
        return IBuilderConfig()

    @refusable(None)
    def create_optimization_profile(self):
        return IOptimizationProfile()

    @refusable(None)
    def build_serialized_network(self, network, config):
        time.sleep(float(switch("build_seconds", 0)))
        b"x" * (int(switch("build_megabytes", 0)) << 20)
        if switch("build_signal"):
            os.kill(os.getpid(), int(switch("build_signal")))
        problem = switch("build_error") or next(_problems(network, config), None)
        if problem:
            return fail(problem, None)
        plan = tensorrt_plan.write(
            network._path,
            VERSION,
            strongly_typed=network._strongly_typed,
            flags=sorted(config._flags),
            pinned=[layer.name for layer in network._layers if _is_pinned(layer)],
            profiles=config._profiles,
            scale=float(switch("scale", 1)),
        )
        return memoryview(plan)  # A buffer, but not bytes.


def _is_pinned(layer):
    is_full = getattr(layer, "precision", None) == DataType.FLOAT
    return is_full and DataType.FLOAT in layer._output_types.values()


def _problems(network, config):
    if network._parser() is None:
        yield "The network is empty, or the parser that owns its weights has been freed."
    yield from _type_problems(network, config._flags)
    for tensor in network._inputs:
        shape = tuple(tensor.shape)
        if -1 in shape and not config._profiles:
            yield "Network has dynamic inputs, but no optimization profile has been defined."
        for profile in config._profiles:
            if -1 in shape and tensor.name not in profile:
                yield f"{tensor.name}: dynamic input is missing dimensions in profile."
            for sizes in profile.get(tensor.name, {}).values():
                if len(sizes) != len(shape) or any(s not in (-1, t) for s, t in zip(shape, sizes)):
                    yield f"{tensor.name}: profile has {sizes}, but the input has {shape}."


def _type_problems(network, flags):
    layers = network._layers
    if network._strongly_typed:
        constrained = any(getattr(one, "precision", None) or one._output_types for one in layers)
        if constrained or flags - {"TF32"}:
            yield "Precision flags and layer precisions are not allowed with strong typing."
        return
    if DataType.HALF in network._model.types.values() and "FP16" not in flags:
        yield "fp16 precision has been set for a layer, but fp16 is not configured in the builder"
    if any(layer._node.operator == "QuantizeLinear" for layer in layers) and "INT8" not in flags:
        yield "Int8 precision has been set for a layer, but int8 is not configured in the builder"
    for layer in layers:
        for index in layer._output_types:
            if layer.get_output(index).dtype not in (DataType.FLOAT, DataType.HALF):
                yield f"{layer.name}: cannot use a floating-point type for output {index}."
