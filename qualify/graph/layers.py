"""Groups nodes into the layers that a person would name, such as "layers.3"."""

import re

_LAYER = re.compile(r"(?:conv_)?(?:layers?|blocks?|stages?|h)[./]\d+")
_MOST_SECTIONS = 20  # Few enough to read as a list.


def layer_names(nodes: list[str]) -> list[str]:
    """Return the layer that each node's name mentions, or "other" for a name that mentions none.

    If no name mentions a layer, the nodes are split in order into equal numbered sections instead.
    """
    matches = [_LAYER.search(node) for node in nodes]
    if any(matches):
        return [match[0] if match else "other" for match in matches]
    sections = min(_MOST_SECTIONS, len(nodes))
    return [f"section {index * sections // len(nodes) + 1}" for index in range(len(nodes))]
