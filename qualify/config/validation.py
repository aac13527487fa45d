"""Checks data against a schema, and words the first mistake for the person who made it."""

import json
import math
from pathlib import Path
from typing import Any

from jsonschema import Draft202012Validator, ValidationError, validators

from qualify.config.schema import Schema
from qualify.errors import ConfigError, suggest

_KINDS = {
    "string": "text in quotes",
    "integer": "a whole number",
    "number": "a finite number",
    "boolean": "true or false",
    "array": "a list in [ ]",
    "object": "a table",
}
_BOUNDS = {"minimum": "at least", "maximum": "at most", "exclusiveMinimum": "above"}

# TOML has nan and inf, and JSON Schema would take 2.0 for a whole number.
_Validator = validators.extend(
    Draft202012Validator,
    type_checker=Draft202012Validator.TYPE_CHECKER.redefine_many(
        {
            "integer": lambda _, value: type(value) is int,
            "number": lambda _, value: type(value) in (int, float) and math.isfinite(value),
        }
    ),
)


def validate(data: Any, schema: Schema, file: Path, prefix: tuple[str, ...] = ()) -> None:
    for error in _Validator(schema).iter_errors(data):
        keys = [*prefix, *(key for key in error.absolute_path if isinstance(key, str))]
        raise ConfigError(f"{file}: {'.'.join(keys) or 'top level'}: {_wording(error, keys)}")


def _wording(error: ValidationError, keys: list[str]) -> str:
    rule, value = error.validator_value, error.instance
    shown = json.dumps(value, default=str, ensure_ascii=False)[:80]
    hint = error.schema.get("description", "")
    match error.validator:
        case "additionalProperties":
            known = error.schema["properties"]
            unknown = next(key for key in value if key not in known)
            advice = suggest(unknown, known) if known else "It takes none; remove it."
            return f"unknown key {unknown!r}. {advice}"
        case "type" if keys[-2:-1] == ["tolerance"] and rule == "object":
            known = ("atol", "rtol", "cosine", "agreement", "min_samples")
            return f"unknown key {keys[-1]!r}. {suggest(keys[-1], known)}"
        case "type":
            kinds = [rule] if isinstance(rule, str) else rule
            return f"must be {' or '.join(_KINDS[kind] for kind in kinds)}, not {shown}. {hint}"
        case "enum":
            return f"unknown value {shown}. {suggest(str(value), rule)}"
        case "minimum" | "maximum" | "exclusiveMinimum":
            return f"must be {_BOUNDS[error.validator]} {rule:,}, not {shown}."
        case "required":
            return f"add the key {rule[0]!r}."
    return f"{shown} is not valid. {hint}"
