"""Static INT8 in the Q/DQ form that TensorRT takes. The rest stays FP32."""

import math
import tempfile
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from qualify.conversion import ranges
from qualify.conversion.calibration import Calibration
from qualify.conversion.mixed_graph import MixedGraph
from qualify.conversion.ranges import Range
from qualify.conversion.search import Part, search
from qualify.graph import editing
from qualify.portable.judge.agreement import Agreement
from qualify.portable.judge.pooled import shortfalls
from qualify.portable.judge.result import Result
from qualify.portable.judge.sums import Sums
from qualify.reference.quiet import quiet
from qualify.run import Run

_OPERATORS = ["MatMul", "Gemm", "Conv"]
# The suite's inputs are others, so the search keeps well inside each mark.
_MOST_ERROR = {"cosine": 0.2}
_MOST_OTHER_ERROR = 0.1
_SHARE_OF_CAP = 0.9


def to_int8(
    source: Path,
    target: Path,
    kept: set[str],
    work: dict[str, int],
    calibration: Calibration,
    run: Run,
) -> dict[str, str]:
    """Returns the layers that it spared, each with the reason."""
    model = editing.load(source)
    names = [
        name
        for node in model.graph
        if _takes_int8(node) and (name := editing.name_of(node)) not in kept
    ]
    found = ranges.measure(source, names, calibration, run.threads)
    nodes = _isolate(model, found)
    parts = [Part(name, [node], work.get(name, 0)) for name, node in nodes.items()]
    mixed = MixedGraph(model, len(parts))
    for at, (name, node) in enumerate(nodes.items()):
        weight = editing.weight_of(node)
        assert weight is not None
        mixed.lower_input(at, node, 0, partial(_on_grid, model.graph, found[name].top))
        mixed.lower_weight(at, node, partial(ranges.weight_on_grid, node, weight), weight)
    spared = search(parts, mixed, calibration, partial(_passes, calibration), run)
    del model, nodes, parts, mixed
    run.progress(f"quantising {len(found) - len(spared)} of {len(found)} layers")
    chosen = {name: value for name, value in found.items() if name not in spared}
    _quantise(source, target, chosen, calibration)
    return spared


def _takes_int8(node: ir.Node) -> bool:
    weight = editing.weight_of(node) if node.op_type in _OPERATORS else None
    if weight is None or weight.dtype != np.float32 or editing.constant(node.inputs[0]) is not None:
        return False
    return node.op_type == "Conv" or (weight.ndim == 2 and not node.attributes.get_int("transA", 0))


def _passes(calibration: Calibration, results: Iterable[Result]) -> bool:
    seen = list(results)
    if any(result.fault or result.worst.ratio > _SHARE_OF_CAP for result in seen):
        return False
    for name, rule in calibration.rules.items():
        own = [d for r in seen if r.sample for d in r.deviations if d.output == name]
        if parts := [deviation.sums for deviation in own if deviation.sums]:
            sums, gain = Sums(parts), rule.policy.gain or math.inf
            most = (
                _MOST_ERROR.get(rule.decision, _MOST_OTHER_ERROR) if rule.policy.rtol else math.inf
            )
            if sums.error > most * sums.size or 2 * abs(sums.gain - 1) > gain:
                return False
        if Agreement.over(d.agreement for d in own).is_below(rule.policy.agreement):
            return False
    return not any(short.requirement.rejects for short in shortfalls(seen, calibration.rules, 0))


def _constant(graph: ir.Graph, name: str, values: np.ndarray) -> ir.Value:
    value = ir.val(name, const_value=ir.tensor(values, name=name))
    graph.register_initializer(value)
    return value


def _on_grid(graph: ir.Graph, top: float, value: ir.Value, name: str) -> ir.Value:
    step = _constant(graph, f"{name}/step", np.array(max(top, 1e-12) / 127, np.float32))
    zero = _constant(graph, f"{name}/zero", np.array(0, np.int8))
    narrow = editing.derive(value, f"{name}/int8", "QuantizeLinear", step, zero)
    return editing.derive(narrow, name, "DequantizeLinear", step, zero)


def _isolate(model: ir.Model, found: dict[str, Range]) -> dict[str, ir.Node]:
    """Give each layer its own evened input and weight, so that no other reader is quantised."""
    nodes = {name: node for node in model.graph if (name := editing.name_of(node)) in found}
    for name, node in nodes.items():
        source, weight, factors = node.inputs[0], editing.weight_of(node), found[name].smoothing
        assert source is not None and weight is not None
        if (centre := found[name].centre) is not None:
            spatial = [1] * (weight.ndim - 2)
            taken, given = (
                _constant(model.graph, f"{name}/{role}", values.reshape(-1, *spatial))
                for role, values in (
                    ("centre", centre),
                    ("shift", ranges.product_of(node, weight, centre)),
                )
            )
            source = editing.derive(source, f"{name}/centred", "Sub", taken)
            editing.append_step(node.outputs[0], f"{name}/product", "Add", given)
        if factors is None:
            own = editing.derive(source, f"{name}/input", "Identity")
        else:
            factors = factors.reshape(-1, *[1] * (weight.ndim - 2))
            inverse = _constant(model.graph, f"{name}/smoothing", 1 / factors)
            own = editing.derive(source, f"{name}/input", "Mul", inverse)
            weight = weight * np.expand_dims(factors, 1 - ranges.input_axis(node))
        node.name = name
        node.replace_input_with(0, own)
        node.replace_input_with(
            1, _constant(model.graph, f"{name}/weight", np.ascontiguousarray(weight))
        )
    RemoveUnusedNodesPass()(model)
    return nodes


def _quantise(
    source: Path,
    target: Path,
    chosen: dict[str, Range],
    calibration: Calibration,
) -> None:
    from onnxruntime import quantization

    model, external = editing.load(source), editing.has_external_data(source)
    if not _isolate(model, chosen):  # The suite then says that the file is not INT8.
        return editing.save(model, target, external)
    tops = {f"{name}/input": np.float32(max(found.top, 1e-12)) for name, found in chosen.items()}
    smallest = min(
        calibration.lessons, key=lambda lesson: calibration.space.tokens(lesson.batch.shape)
    )
    batches = iter([smallest.batch.inputs])

    # The ranges are given, but it insists on data.
    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> Any:
            return next(batches, None)

    with quiet(), tempfile.TemporaryDirectory(dir=target.parents[1]) as scratch:
        editing.save(model, Path(scratch, target.name), external=True)
        del model
        quantization.quantize_static(
            Path(scratch, target.name),
            target,
            Reader(),
            op_types_to_quantize=_OPERATORS,
            nodes_to_quantize=list(chosen),
            per_channel=True,
            use_external_data_format=external,
            extra_options={
                "ActivationSymmetric": True,
                "QuantizeBias": False,
                "AddQDQPairToWeight": True,  # So that the graph can be judged without rounding.
                "OpTypesToExcludeOutputQuantization": _OPERATORS,
                "TensorQuantOverrides": {
                    name: [{"rmin": -top, "rmax": top}] for name, top in tops.items()
                },
            },
        )
