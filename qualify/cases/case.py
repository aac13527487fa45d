"""A case: one batch to try, as plain data. `Case` is public."""

import io
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np

from qualify.cache.digest import digest
from qualify.cases.storage import from_data, to_data
from qualify.errors import ConfigError
from qualify.portable.arrays import Arrays

FORMAT = 1  # Of saved cases.


@dataclass(frozen=True, repr=False)
class Case:
    """Either real `inputs`, or a recipe from which the task generates a batch.

    `shape` is the padded batch's. `rows` gives each row's live size along an axis, and a row is
    full along an axis that it leaves out. A seed gives a sequence of rows of each size, and the
    batch takes them from `first_row` on.
    """

    shape: Mapping[str, int] = field(default_factory=dict)
    rows: Mapping[str, Sequence[int]] = field(default_factory=dict)
    content: str = "natural"
    seed: int = 0
    inputs: Sequence[Any] = ()
    first_row: int = 0

    def __post_init__(self) -> None:
        if bool(self.shape) == bool(len(self.inputs)):
            raise ValueError("a Case takes either `shape` or a non-empty list of `inputs`")
        if not all(isinstance(size, int) and size > 0 for size in self.shape.values()):
            raise ValueError(f"sizes must be whole numbers above 0, not {dict(self.shape)}")
        if not (isinstance(self.first_row, int) and self.first_row >= 0):
            raise ValueError(f"first_row must be a whole number from 0, not {self.first_row!r}")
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
        path = Path(path)
        try:
            data = json.loads(path.read_bytes())
            if data["format"] != FORMAT:
                raise ValueError(f"it has format {data['format']}, which needs a newer qualify")
            beside = path.with_suffix(".npz")
            return Case(**from_data(data["case"], dict(np.load(beside)) if beside.exists() else {}))
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            advice = "Give a file that a failed run saved in reports/_failures."
            raise ConfigError(f"{path} is not a saved case ({error}). {advice}") from None

    def __repr__(self) -> str:
        return f"Case({', '.join(f'{key}={value!r}' for key, value in given_fields(self).items())})"


def given_fields(case: Case) -> dict[str, object]:
    """The fields that are not at their defaults."""
    values = {}
    for item in fields(case):
        value = getattr(case, item.name)
        if len(value) if item.default in (MISSING, ()) else value != item.default:
            values[item.name] = value
    return values


def case_id(case: Case) -> str:
    # Audio and images may be named by a string, and the file behind it can change.
    named = [Path(item) for item in case.inputs if isinstance(item, str) and os.path.isfile(item)]
    return digest(given_fields(case), named)[:16]


def serialise(case: Case) -> tuple[Any, bytes]:
    """The case as `Case.load` reads it: JSON, and an .npz if it has arrays."""
    arrays: Arrays = {}
    data = {"format": FORMAT, "case": to_data(given_fields(case), arrays)}
    stream = io.BytesIO()
    if arrays:
        np.savez_compressed(stream, **arrays)  # type: ignore[arg-type]
    return data, stream.getvalue()


def sample_id(value: object) -> str:
    """The id of the case that holds this sample alone."""
    return case_id(Case(inputs=[value]))
