"""Checks a table's keys, and words the first mistake for the person who made it.

pydantic's own messages speak of Python's types. So `Keys` turns each error into a `ValueError`
whose arguments are a plain sentence, and then the path to the mistake within the key's value.
`validate` joins those into a line that names the file and the key.
"""

import json
import re
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, field_validator, model_validator

from qualify.errors import ConfigError, suggest

# What a value should have been, by the type of pydantic's error.
_EXPECTED = {
    "string_type": "text in quotes",
    "int_type": "a whole number",
    "float_type": "a finite number",
    "finite_number": "a finite number",
    "bool_type": "true or false",
    "list_type": "a list in [ ]",
    "dict_type": "a table",
    "model_type": "a table",
}
_BOUNDS = {"ge": "at least", "le": "at most", "gt": "above"}
_MOST_SHOWN_LETTERS = 80  # Of a wrong value.


class Keys(BaseModel):
    """The base of every table of models.toml. It is strict about types, and frozen."""

    model_config = ConfigDict(strict=True, frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        """Refuse an unknown key, and suggest a known one. Some tables take further tables."""
        if not isinstance(data, dict):
            return data
        takes_tables = cls.model_config["extra"] == "allow"
        known = cls.model_fields
        for key, value in data.items():
            if key not in known and not (takes_tables and isinstance(value, dict)):
                advice = suggest(key, known) if known else "It takes none; remove it."
                raise ValueError(f"unknown key {key!r}. {advice}")
        return data

    @field_validator("*", mode="wrap")
    @classmethod
    def _with_description(cls, value: Any, handler: Any, info: Any) -> Any:
        """Word pydantic's first error about a key, with the key's description as a hint."""
        try:
            return handler(value)
        except ValidationError as errors:
            error = errors.errors()[0]
            if error["type"] == "value_error":  # It has been worded already.
                raise
            hint = cls.model_fields[info.field_name].description or ""
            raise ValueError(_wording(error, hint), *error["loc"]) from None

    def written(self) -> dict[str, Any]:
        """Return the keys that were set, without the defaults of the others."""
        return self.model_dump(exclude_unset=True)


T = TypeVar("T", bound=Keys)


def validate(data: Any, keys: type[T], file: Path, prefix: tuple[str, ...] = ()) -> T:
    """Return the data as an instance of `keys`, or raise `ConfigError` for its first mistake.

    `prefix` is the path of keys at which the data stands in `file`.
    """
    try:
        return keys.model_validate(data)
    except ValidationError as errors:
        error = errors.errors()[0]
        problem, *below = error["ctx"]["error"].args
        path = [key for key in (*prefix, *error["loc"], *below) if isinstance(key, str)]
        raise ConfigError(f"{file}: {'.'.join(path) or 'top level'}: {problem}") from None


def _wording(error: Any, hint: str) -> str:
    """Return one of pydantic's errors as a sentence. `hint` says what the key is for."""
    error_type = error["type"]
    value = error["input"]
    rules = error.get("ctx", {})
    shown = json.dumps(value, default=str, ensure_ascii=False)[:_MOST_SHOWN_LETTERS]
    for bound, words in _BOUNDS.items():
        if bound in rules:
            return f"must be {words} {rules[bound]:,.0f}, not {shown}."
    if error_type in _EXPECTED:
        return f"must be {_EXPECTED[error_type]}, not {shown}. {hint}"
    if error_type == "literal_error":
        choices = re.findall("'(.*?)'", rules["expected"])
        return f"unknown value {shown}. {suggest(str(value), choices)}"
    if error_type == "missing":
        return "missing. Add it."
    return f"{shown} is not valid. {hint}"
