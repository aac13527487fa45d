"""How TensorRT-RTX differs from JetPack's TensorRT, and what to write when it refuses a node."""

import re
import tomllib
from collections.abc import Collection
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from qualify.graph import editing
from qualify.graph.qdq import QDQ

_KNOWN = tomllib.loads(Path(__file__).with_name("knowledge.toml").read_text(encoding="utf-8"))


def advice(operator: str, reason: str) -> str:
    """What to write instead, for a node of this operator that was refused for this reason."""
    fitting = (a for a in _KNOWN["advice"] if re.search(a["pattern"], f"{operator}: {reason}"))
    return str(next(fitting)["text"])


def why_left_out(node: ir.Node, plugins: Collection[str]) -> str:
    """Why this builder cannot speak for JetPack on the node, or an empty string if it can."""
    for difference in _KNOWN["differences"]:
        if difference["operator"] != node.op_type:
            continue
        attribute = difference.get("attribute")  # If there is one, only nodes that set it differ.
        if not attribute or node.attributes.get_string(attribute, "none") != "none":
            return f"{node.op_type} ({difference['why']})"
    if node.op_type in plugins:
        return f"{node.op_type} (your plugin provides it)"
    if node.domain == "com.microsoft" and node.op_type not in QDQ:
        return f"{node.op_type} (it is onnxruntime's own)"
    for body in editing.subgraphs(node):
        for inner in body:
            if why := why_left_out(inner, plugins):
                return why
    return ""


def cut(model: ir.Model, plugins: Collection[str]) -> list[str]:
    """Keep only what comes before the nodes that are left out. Returns why each was."""
    graph, dtypes = model.graph, editing.element_types(model)
    reasons = {node: why for node in graph if (why := why_left_out(node, plugins))}
    lost: set[ir.Value] = set()  # Values that depend on a node which is left out.
    ends = list(graph.outputs)  # Those that may become the outputs of what remains.
    for node in graph:
        read = editing.captured(node)
        if node in reasons or lost.intersection(read):
            lost.update(node.outputs)
            ends += read
    graph.outputs.clear()
    for value in dict.fromkeys(ends):
        dtype = dtypes.get(value.name, editing.FLOAT32)
        computed = value.producer() and editing.constant(value) is None
        # An integer may be a shape, which TensorRT treats apart.
        if value not in lost and computed and (dtype.is_floating_point() or dtype.name == "BOOL"):
            value.dtype = dtype
            graph.outputs.append(value)
    # A branch that reads a lost value would keep it alive.
    graph.remove([node for node in graph if lost.intersection(node.outputs)])
    RemoveUnusedNodesPass()(model)
    return list(dict.fromkeys(reasons.values()))
