"""A case: one batch to try, as plain data. `Case` is public."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np

from qualify.device.files import sha256


@dataclass(frozen=True, repr=False)
class Case:
    """Either real `inputs`, or a recipe from which the task generates a batch.

    `shape` is the padded batch's. `rows` gives each row's live size along an axis, and a row is
    full along an axis that it leaves out.
    """

    shape: Mapping[str, int] = field(default_factory=dict)
    rows: Mapping[str, Sequence[int]] = field(default_factory=dict)
    content: str = "natural"
    seed: int = 0
    inputs: Sequence[Any] = ()

    def __post_init__(self) -> None:
        if bool(self.shape) == bool(len(self.inputs)):
            raise ValueError("a Case takes either `shape` or a non-empty list of `inputs`")
        if not all(isinstance(size, int) and size > 0 for size in self.shape.values()):
            raise ValueError(f"sizes must be whole numbers above 0, not {dict(self.shape)}")
        for axis, sizes in self.rows.items():
            fits = all(0 < size <= self.shape.get(axis, 0) for size in sizes)
            if not fits or len(sizes) != self.shape.get("batch"):
                raise ValueError(f"rows[{axis!r}] needs one size a row, each within `shape`")
        # One spelling for each case, so that equal cases run once.
        padded = {a: list(sizes) for a, sizes in self.rows.items() if min(sizes) < self.shape[a]}
        object.__setattr__(self, "rows", padded)

    @staticmethod
    def load(path: str | Path) -> "Case":
        """A case that a failed run saved."""
        from qualify.cases.storage import load_case

        return load_case(Path(path))

    def __repr__(self) -> str:
        return f"Case({', '.join(f'{key}={value!r}' for key, value in given_fields(self).items())})"


def given_fields(case: Case) -> dict[str, Any]:
    """The fields that are not at their defaults."""
    values = {}
    for item in fields(case):
        value = getattr(case, item.name)
        if len(value) if item.default in (MISSING, ()) else value != item.default:
            values[item.name] = value
    return values


def digest(*parts: Any) -> str:
    """A hash of content: arrays and files count by their bytes."""
    text = json.dumps(parts, sort_keys=True, default=_plain)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def case_id(case: Case) -> str:
    # Audio and images may be named by a string, and the file behind it can change.
    named = [Path(item) for item in case.inputs if isinstance(item, str) and os.path.isfile(item)]
    return digest(given_fields(case), named)[:16]


def _plain(value: Any) -> Any:
    if isinstance(value, Path):
        return sha256(value) if value.is_file() else str(value)
    array = np.ascontiguousarray(value)
    if array.dtype.hasobject:
        raise TypeError(f"an input must be text, a path, an array or JSON data, not {value!r}")
    return [str(array.dtype), array.shape, hashlib.sha256(array.tobytes()).hexdigest()]
