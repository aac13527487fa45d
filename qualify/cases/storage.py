"""Turns a case's raw inputs into JSON data and back.

JSON cannot hold an array, so each is kept apart, and {"$array": "array0"} stands in its place.
"""

from pathlib import Path
from typing import Any

import numpy as np

from qualify.portable.arrays import Arrays


def to_data(value: Any, arrays: Arrays) -> Any:
    """Return the value as JSON data. Each array in it is added to `arrays`."""
    if isinstance(value, list | tuple):
        return [to_data(item, arrays) for item in value]
    if isinstance(value, dict):
        return {key: to_data(item, arrays) for key, item in value.items()}
    if isinstance(value, Path):
        return str(value)
    if isinstance(value, str | int | float | None):
        return value
    name = f"array{len(arrays)}"
    arrays[name] = np.asarray(value)
    return {"$array": name}


def from_data(value: Any, arrays: Arrays) -> Any:
    """Return the value that `to_data` was given, with lists for tuples and text for paths."""
    if isinstance(value, list):
        return [from_data(item, arrays) for item in value]
    if not isinstance(value, dict):
        return value
    if "$array" in value:
        return arrays[value["$array"]]
    return {key: from_data(item, arrays) for key, item in value.items()}
