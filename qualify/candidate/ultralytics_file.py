"""Reads from a file that Ultralytics exported how its head and its suppression were set."""

from __future__ import annotations

import ast
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qualify.cache.keys import about_file
from qualify.candidate.artifact import Artifact
from qualify.reference.reference import Reference

if TYPE_CHECKING:
    import onnx_ir as ir

_OVERLAP_INPUT = 3  # Of a NonMaxSuppression node.


def differing_options(reference: Reference, artifact: Artifact) -> dict[str, Any]:
    """Return the options of the task `yolo` that a supplied file has otherwise than its entry.

    Some of them show only on crowded pictures, which the samples may lack. They also go into the
    hand-over, so they are read from the graph, and not left to the comparison of outputs.
    """

    def compare() -> dict[str, Any]:
        (path,) = artifact.paths.values()
        metadata, options = read_export(path)
        if "stride" not in metadata:  # Another tool's graph may not mean what Ultralytics' does.
            return {}
        return reference.model.task.options_that_differ({"head": "raw"} | options)

    return reference.memo.value(about_file(artifact.hashes, "options"), dict[str, Any], compare)


def read_export(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the metadata that Ultralytics wrote, and the task's options that the graph shows."""
    from qualify.graph import editing

    model = editing.load(path)
    metadata = {}
    for key, text in model.metadata_props.items():
        try:
            metadata[key] = ast.literal_eval(text)
        except (ValueError, SyntaxError):  # Plain text, such as the date, which is not needed.
            continue
    nodes = list(model.graph.all_nodes())
    operators = [node.op_type for node in nodes]
    if "NonMaxSuppression" in operators or metadata.get("args", {}).get("nms"):
        options = {"head": "nms"} | _suppression(nodes)
    elif metadata.get("end2end"):
        # It ranks the cells, and then their classes too unless it is agnostic.
        options = {"head": "end2end", "agnostic_nms": operators.count("TopK") == 1}
    else:
        return metadata, {}
    shape = model.graph.outputs[0].shape
    if shape and isinstance(shape[1], int):
        options["max_det"] = shape[1]
    return metadata, options


def _suppression(nodes: list[ir.Node]) -> dict[str, Any]:
    """Return those settings of suppression that these nodes show."""
    options: dict[str, Any] = {}
    overlaps = _fractions(nodes, "NonMaxSuppression", _OVERLAP_INPUT)
    for node, bound in _fractions(nodes, "Greater", 1) + _fractions(nodes, "GreaterOrEqual", 1):
        # An oriented model compares its overlaps itself, once it has ranked its boxes.
        if _comes_after("TopK", node):
            overlaps.append((node, bound))
        else:
            options.setdefault("conf", bound)
    if overlaps:
        node, options["iou"] = overlaps[0]
        # To suppress within each class, the graph moves each box by its best class's number.
        options["agnostic_nms"] = not _comes_after("ArgMax", node)
    return options


def _comes_after(operator: str, node: ir.Node) -> bool:
    """Return whether the values of the node's first input depend on such an operator."""
    from qualify.graph import editing

    producers = (value.producer() for value in editing.feeding(filter(None, node.inputs[:1])))
    return any(producer and producer.op_type == operator for producer in producers)


def _fractions(nodes: list[ir.Node], operator: str, index: int) -> list[tuple[ir.Node, float]]:
    """Return each such node whose input at `index` is a constant between 0 and 1, with that."""
    from qualify.graph import editing

    found = []
    for node in nodes:
        if node.op_type != operator or index >= len(node.inputs):
            continue
        value = node.inputs[index]
        while value and (producer := value.producer()) and producer.op_type == "Cast":
            value = producer.inputs[0]
        tensor = editing.constant(value)
        if tensor is not None and tensor.size == 1 and 0 < tensor.numpy() < 1:
            # numpy prints the shortest digits for the type, so FP16's 0.3999 is read as 0.4.
            found.append((node, float(str(tensor.numpy().flat[0]))))
    return found
