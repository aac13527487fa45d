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

FORMAT = 1  # The version of the format in which cases are saved.


@dataclass(frozen=True, repr=False)
class Case:
    """One batch to run: either raw `inputs`, or a recipe from which the task generates the rows.

    `Case({"batch": 2, "sequence": 9}, rows={"sequence": [9, 4]})` is two rows of 9 tokens, of which
    the second has 4 tokens and then padding. The same case always gives the same arrays.

    Attributes:
        shape: The padded batch's size along each axis.
        rows: Each row's size without padding, by axis. Rows are full along an axis left out.
        content: What the rows hold, such as "natural" or "noise". The task says which it knows.
        seed: Chooses the rows. A seed gives an endless sequence of rows of each size.
        inputs: Raw inputs, such as texts, in place of all the other fields.
        first_row: The place in the seed's sequence from which the batch takes its rows.

    Raises:
        ValueError: It has both `shape` and `inputs`, or neither, or sizes that do not fit.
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
        padded = {
            axis: list(sizes) for axis, sizes in self.rows.items() if min(sizes) < self.shape[axis]
        }
        object.__setattr__(self, "rows", padded)

    @staticmethod
    def load(path: str | Path) -> "Case":
        """Read a case that a failed run saved.

        Args:
            path: Its JSON file in reports/_failures. Any arrays are in an .npz file beside it.

        Returns:
            The case.

        Raises:
            ConfigError: The file is not a saved case.
        """
        path = Path(path)
        try:
            data = json.loads(path.read_bytes())
            if data["format"] != FORMAT:
                raise ValueError(f"it has format {data['format']}, which needs a newer qualify")
            stored = data["case"]
            array_file = path.with_suffix(".npz")
            arrays = dict(np.load(array_file)) if array_file.exists() else {}
            return Case(**from_data(stored, arrays))
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            advice = "Give a file that a failed run saved in reports/_failures."
            raise ConfigError(f"{path} is not a saved case ({error}). {advice}") from None

    def __repr__(self) -> str:
        arguments = [f"{name}={value!r}" for name, value in given_fields(self).items()]
        return f"Case({', '.join(arguments)})"


def given_fields(case: Case) -> dict[str, object]:
    """Return the case's fields that are not at their defaults, by name."""
    values = {}
    for item in fields(case):
        value = getattr(case, item.name)
        is_collection = item.default in (MISSING, ())  # Its default is to be empty.
        is_given = len(value) > 0 if is_collection else value != item.default
        if is_given:
            values[item.name] = value
    return values


def case_id(case: Case) -> str:
    """Return a short hash of a case, which covers the content of any files that it names."""
    # Audio and images may be named by a string, and the file behind it can change.
    files = [Path(item) for item in case.inputs if isinstance(item, str) and os.path.isfile(item)]
    return digest(given_fields(case), files)[:16]


def serialise(case: Case) -> tuple[Any, bytes]:
    """Return a case as `Case.load` reads it: JSON data, and an .npz's bytes if it has arrays."""
    arrays: Arrays = {}
    data = {"format": FORMAT, "case": to_data(given_fields(case), arrays)}
    stream = io.BytesIO()
    if arrays:
        np.savez_compressed(stream, **arrays)  # type: ignore[arg-type]
    return data, stream.getvalue()


def sample_id(value: object) -> str:
    """Return the id of the case that holds this sample alone."""
    return case_id(Case(inputs=[value]))
