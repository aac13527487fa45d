"""Groups nodes into the layers that a person would name."""

import re

_LAYER = re.compile(r"(?:conv_)?(?:layers?|blocks?|stages?|h)[./]\d+")


def layer_names(nodes: list[str]) -> list[str]:
    """Each node's layer, or "other". Where names say nothing, equal sections stand for layers."""
    names = [match[0] if (match := _LAYER.search(node)) else "other" for node in nodes]
    if set(names) == {"other"}:
        count = len(nodes)
        return [f"section {at * min(20, count) // count + 1}" for at in range(count)]
    return names
