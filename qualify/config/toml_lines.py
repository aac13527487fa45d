"""Values as they are written in models.toml, for advice that can be pasted."""

import json
from typing import Any


def toml(value: Any) -> str:
    if isinstance(value, dict):
        pairs = (
            f"{k if k.isidentifier() and k.isascii() else toml(k)} = {toml(v)}"
            for k, v in value.items()
        )
        return f"{{ {', '.join(pairs)} }}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(toml, value))}]"
    return json.dumps(value, ensure_ascii=False, default=str)
