"""Finds the rows of a graph's token embedding table that differ from the checkpoint's.

Running every token would take minutes. Comparing the tables names the few worth running. Each row
is compared by a short fingerprint, so that the checkpoint's whole table need not be kept.
"""

import numpy as np
import onnx_ir as ir

from qualify.graph import editing

# The index of each operator's table among its inputs. The second operator is onnxruntime's fusion.
_TABLE_INPUT = {"Gather": 0, "EmbedLayerNormalization": 2}
_PROJECTIONS = 4
# How far rounding alone may move a fingerprint, as a share of the fingerprints' mean size.
_FP32_ROUNDING = 1e-5
_OTHER_ROUNDING = 5e-3


def fingerprint(table: np.ndarray) -> np.ndarray:
    """Return a few projections of each row, on random directions that are the same every time."""
    rng = np.random.default_rng(0)
    directions = rng.standard_normal((table.shape[1], _PROJECTIONS), np.float32)
    return table.astype(np.float32, copy=False) @ directions


def suspect_tokens(model: ir.Model, wanted: np.ndarray, width: int) -> list[int] | None:
    """Return the ids of the tokens whose rows differ or are missing, the worst first.

    `wanted` is the fingerprint of the checkpoint's table, whose rows have `width` values. Returns
    None if the graph has no table of that width.
    """
    tables = _tables(model, width)
    if not tables:
        return None
    # Positions and token types have tables too, so take the one with the nearest number of rows.
    table = min(tables, key=lambda table: abs(table.size // width - len(wanted)))
    actual = fingerprint(table.numpy())[: len(wanted)]
    differences = np.abs(actual - wanted[: len(actual)]).max(axis=1)
    distance = np.full(len(wanted), np.inf)
    distance[: len(actual)] = np.nan_to_num(differences, nan=np.inf)

    rounding = _FP32_ROUNDING if table.dtype == editing.FLOAT32 else _OTHER_ROUNDING
    tolerance = rounding * np.abs(wanted).mean()
    worst_first = np.argsort(-distance, kind="stable")
    return worst_first[distance[worst_first] > tolerance].tolist()


def _tables(model: ir.Model, width: int) -> list[ir.TensorProtocol]:
    """Return the stored float matrices of this width in which the graph looks up rows."""
    tables = []
    for node in model.graph.all_nodes():
        if node.op_type not in _TABLE_INPUT:
            continue
        table = editing.constant(node.inputs[_TABLE_INPUT[node.op_type]])
        if (
            table is not None
            and list(table.shape)[1:] == [width]
            and table.dtype.is_floating_point()
        ):
            tables.append(table)
    return tables
