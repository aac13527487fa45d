"""Writes and reads the files in a bundle's cases/ folder, which the device runs again.

Each is a plain .npz file, with these arrays:

- input/NAME: an input of the model.
- expected/NAME: PyTorch's output.
- valid/NAME: a mask of the values in that output which are to be compared.
- live/NAME: a mask of the values that are not padding. Only a *thinned* output has it: one so
  large that only some of its vectors are saved, which makes `valid` the smaller mask.
"""

from __future__ import annotations

import io
from collections import defaultdict
from pathlib import Path

import numpy as np

from ..arrays import Arrays
from ..judge.constants import LEAST_VALUES
from ..judge.rule import Expectation, Rule
from .plan import SavedCase

_OUTPUT_BYTES = 256 * 1024  # A larger output is thinned to about this size, if it can be.


def pack(inputs: Arrays, expectation: Expectation, rules: dict[str, Rule]) -> bytes:
    """Return the content of the .npz file for one case."""
    arrays = {f"input/{name}": array for name, array in inputs.items()}
    # A decision on several outputs together, such as a detector's, needs all of each.
    read_jointly = {name for rule in rules.values() for name in getattr(rule.decider, "reads", ())}
    for name, output in expectation.outputs.items():
        valid = expectation.valid.get(name, np.array(True))
        is_large = output.ndim > 1 and output.nbytes > _OUTPUT_BYTES
        if is_large and rules[name].decider.by_vector and name not in read_jointly:
            arrays[f"live/{name}"] = valid
            valid = _thinned(output, valid, rules[name])
            output = np.where(valid, output, 0)  # Zeros compress to almost nothing.
        arrays[f"expected/{name}"] = output
        arrays[f"valid/{name}"] = valid
    stream = io.BytesIO()
    np.savez_compressed(stream, **arrays)  # type: ignore[arg-type]
    return stream.getvalue()


def unpack(bundle: Path, case: SavedCase) -> tuple[Arrays, Expectation, Arrays]:
    """Return a case's inputs, what is expected, and masks of where the outputs are not padding."""
    groups: dict[str, Arrays] = defaultdict(dict)
    with np.load(bundle / case.file, allow_pickle=False) as archive:
        for key in archive.files:
            group, name = key.split("/", 1)
            groups[group][name] = archive[key]
    expectation = Expectation(groups["expected"], groups["valid"], case.limits)
    return groups["input"], expectation, {**groups["valid"], **groups["live"]}


def _thinned(output: np.ndarray, valid: np.ndarray, rule: Rule) -> np.ndarray:
    """Return a mask that keeps evenly spaced vectors of each row, the first and last among them."""
    full_mask = rule.classes_last(np.broadcast_to(valid, output.shape))
    # INT8's limit is on a row's average error, which a few vectors would not show fairly.
    least_vectors = 2 if rule.limit.row is None else 2 * LEAST_VALUES
    vector_bytes = full_mask.shape[-1] * output.itemsize
    vectors_a_row = max(least_vectors, _OUTPUT_BYTES // (len(full_mask) * vector_bytes))
    kept = np.zeros((*full_mask.shape[:-1], 1), bool)
    for kept_in_row, row_mask in zip(kept, full_mask):
        vectors = np.flatnonzero(row_mask.any(axis=-1))
        count = min(vectors_a_row, len(vectors))
        evenly_spaced = np.linspace(0, len(vectors) - 1, count).astype(int)
        kept_in_row.flat[vectors[evenly_spaced]] = True
    return rule.classes_back(kept) & valid
