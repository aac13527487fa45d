"""Checks a table's keys, and words the first mistake for the person who made it."""

import json
import re
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, field_validator, model_validator

from qualify.errors import ConfigError, suggest

_KINDS = {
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


class Keys(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        takes_tables, known = cls.model_config["extra"] == "allow", cls.model_fields
        for key, value in data.items() if isinstance(data, dict) else ():
            if key not in known and not (takes_tables and isinstance(value, dict)):
                advice = suggest(key, known) if known else "It takes none; remove it."
                raise ValueError(f"unknown key {key!r}. {advice}")
        return data

    @field_validator("*", mode="wrap")
    @classmethod
    def _with_description(cls, value: Any, handler: Any, info: Any) -> Any:
        try:
            return handler(value)
        except ValidationError as errors:
            error = errors.errors()[0]
            if error["type"] == "value_error":
                raise
            hint = cls.model_fields[info.field_name].description or ""
            raise ValueError(_wording(error, hint), *error["loc"]) from None

    def written(self) -> dict[str, Any]:
        return self.model_dump(exclude_unset=True)


T = TypeVar("T", bound=Keys)


def validate(data: Any, keys: type[T], file: Path, prefix: tuple[str, ...] = ()) -> T:
    try:
        return keys.model_validate(data)
    except ValidationError as errors:
        error = errors.errors()[0]
        problem, *below = error["ctx"]["error"].args
        path = [key for key in (*prefix, *error["loc"], *below) if isinstance(key, str)]
        raise ConfigError(f"{file}: {'.'.join(path) or 'top level'}: {problem}") from None


def _wording(error: Any, hint: str) -> str:
    kind, value, rules = error["type"], error["input"], error.get("ctx", {})
    shown = json.dumps(value, default=str, ensure_ascii=False)[:80]
    for bound in _BOUNDS.keys() & rules:
        return f"must be {_BOUNDS[bound]} {rules[bound]:,.0f}, not {shown}."
    if kind in _KINDS:
        return f"must be {_KINDS[kind]}, not {shown}. {hint}"
    if kind == "literal_error":
        choices = re.findall("'(.*?)'", rules["expected"])
        return f"unknown value {shown}. {suggest(str(value), choices)}"
    return "missing. Add it." if kind == "missing" else f"{shown} is not valid. {hint}"
