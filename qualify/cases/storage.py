"""Cases as files: JSON, with any arrays in an .npz of the same name."""

import io
import json
from pathlib import Path
from typing import Any

import numpy as np

from qualify.cases.case import Case, given_fields
from qualify.device.files import FORMAT
from qualify.device.rules import Arrays
from qualify.errors import ConfigError


def to_data(value: Any, arrays: Arrays) -> Any:
    """JSON data, with each array moved into `arrays`."""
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
    if isinstance(value, list):
        return [from_data(item, arrays) for item in value]
    if not isinstance(value, dict):
        return value
    if "$array" in value:
        return arrays[value["$array"]]
    return {key: from_data(item, arrays) for key, item in value.items()}


def serialise(case: Case) -> tuple[dict[str, Any], bytes]:
    arrays: Arrays = {}
    data = {"format": FORMAT, "case": to_data(given_fields(case), arrays)}
    stream = io.BytesIO()
    if arrays:
        np.savez_compressed(stream, **arrays)  # type: ignore[arg-type]
    return data, stream.getvalue()


def load_case(path: Path) -> Case:
    try:
        data = json.loads(path.read_bytes())
        if data["format"] != FORMAT:
            raise ValueError(f"it has format {data['format']}, which needs a newer qualify")
        beside = path.with_suffix(".npz")
        return Case(**from_data(data["case"], dict(np.load(beside)) if beside.exists() else {}))
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        advice = "Give a file that a failed run saved in reports/_failures."
        raise ConfigError(f"{path} is not a saved case ({error}). {advice}") from None
