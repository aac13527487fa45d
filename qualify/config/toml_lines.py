"""Values as they are written in models.toml, for advice that can be pasted."""

import json
from typing import Any


def toml(value: Any) -> str:
    """Return a value as TOML on one line, such as `{ batch = [1, 8] }`."""
    if isinstance(value, dict):
        pairs = [f"{_key(key)} = {toml(item)}" for key, item in value.items()]
        return f"{{ {', '.join(pairs)} }}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(toml, value))}]"
    return json.dumps(value, ensure_ascii=False, default=str)


def _key(name: str) -> str:
    """Return a table's key, in quotes unless it is a plain name."""
    return name if name.isidentifier() and name.isascii() else toml(name)
