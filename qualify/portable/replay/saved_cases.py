"""The files in a bundle's cases/ folder: inputs and expected outputs, as plain .npz."""

from __future__ import annotations

import io
from collections import defaultdict
from pathlib import Path

import numpy as np

from ..arrays import Arrays
from ..judge.constants import LEAST_VALUES
from ..judge.rule import Expectation, Rule
from .plan import SavedCase

_OUTPUT_BYTES = 256 * 1024


def pack(inputs: Arrays, expectation: Expectation, rules: dict[str, Rule]) -> bytes:
    arrays = {f"input/{name}": array for name, array in inputs.items()}
    whole = {name for rule in rules.values() for name in getattr(rule.decider, "reads", ())}
    for name, output in expectation.outputs.items():
        valid = expectation.valid.get(name, np.array(True))
        large = output.ndim > 1 and output.nbytes > _OUTPUT_BYTES
        if large and rules[name].decider.by_vector and name not in whole:
            arrays[f"live/{name}"] = valid
            valid = _thinned(output, valid, rules[name])
            output = np.where(valid, output, 0)
        arrays[f"expected/{name}"], arrays[f"valid/{name}"] = output, valid
    stream = io.BytesIO()
    np.savez_compressed(stream, **arrays)  # type: ignore[arg-type]
    return stream.getvalue()


def unpack(bundle: Path, case: SavedCase) -> tuple[Arrays, Expectation, Arrays]:
    """The inputs, what is expected, and where the outputs are not padding."""
    parts: dict[str, Arrays] = defaultdict(dict)
    with np.load(bundle / case.file, allow_pickle=False) as archive:
        for key in archive.files:
            part, name = key.split("/", 1)
            parts[part][name] = archive[key]
    expectation = Expectation(parts["expected"], parts["valid"], case.limits)
    return parts["input"], expectation, {**parts["valid"], **parts["live"]}


def _thinned(output: np.ndarray, valid: np.ndarray, rule: Rule) -> np.ndarray:
    """A mask that keeps evenly spaced vectors of each row, the first and last among them."""
    whole = rule.classes_last(np.broadcast_to(valid, output.shape))
    # INT8's limit is on a row's average error, which a few vectors would not show fairly.
    least = 2 if rule.limit.row is None else 2 * LEAST_VALUES
    count = max(least, _OUTPUT_BYTES // (len(whole) * whole.shape[-1] * output.itemsize))
    kept = np.zeros((*whole.shape[:-1], 1), bool)
    for row, mask in zip(kept, whole):
        live = np.flatnonzero(mask.any(axis=-1))
        row.flat[live[np.linspace(0, len(live) - 1, min(count, len(live))).astype(int)]] = True
    return rule.classes_back(kept) & valid
