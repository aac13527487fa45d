"""Finds the rows of the token table that differ from the checkpoint's.

Running every token would take minutes. Comparing the tables names the few worth running.
"""

import numpy as np
import onnx

from qualify.graph import editing
from qualify.graph.model_file import ModelFile

_TABLE_INPUT = {"Gather": 0, "EmbedLayerNormalization": 2}  # The second is onnxruntime's fusion.


def fingerprint(table: np.ndarray) -> np.ndarray:
    """A few random projections of each row."""
    directions = np.random.default_rng(0).standard_normal((table.shape[1], 4), np.float32)
    return table.astype(np.float32, copy=False) @ directions


def suspect_tokens(file: ModelFile, wanted: np.ndarray, width: int) -> list[int] | None:
    """Ids whose rows differ, the worst first. None if the graph has no such table."""
    known = editing.constants(file.model)
    nodes = list(editing.all_nodes(file.model))
    gathered = [n.input[_TABLE_INPUT[n.op_type]] for n in nodes if n.op_type in _TABLE_INPUT]
    names = [
        name
        for name in gathered
        if name in known
        and known[name].dims[1:] == [width]
        and known[name].data_type in editing.FLOATS
    ]
    if not names:
        return None
    name = min(names, key=lambda name: abs(known[name].dims[0] - len(wanted)))
    tensor = known[name]
    if tensor.data_location != onnx.TensorProto.EXTERNAL:
        tensor = editing.constants(onnx.load(file.path, "protobuf", load_external_data=False))[name]
    copy = onnx.TensorProto()
    copy.CopyFrom(tensor)
    got = fingerprint(onnx.numpy_helper.to_array(copy, str(file.path.parent)))[: len(wanted)]
    distance = np.full(len(wanted), np.inf)
    distance[: len(got)] = np.nan_to_num(np.abs(got - wanted[: len(got)]).max(axis=1), nan=np.inf)
    rounding = 1e-5 if tensor.data_type == onnx.TensorProto.FLOAT else 5e-3
    worst_first = np.argsort(-distance, kind="stable")
    return worst_first[distance[worst_first] > rounding * np.abs(wanted).mean()].tolist()
