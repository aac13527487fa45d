"""Reads a checkpoint's JSON and imports the user's modules, with errors that name them."""

import json
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from qualify.errors import Unjudged, brief


def read_json(path: Path) -> Any:
    """Return what a checkpoint's JSON file holds, or an empty dict if there is no such file."""
    try:
        return json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError as error:
        title = f"{path} is not JSON ({error}). Save the checkpoint again."
        raise Unjudged(title, blocking=True) from None


def import_named(name: str, home: Path, key: str) -> Any:
    """Import and return what `name` names, as "module:attribute".

    The folder `home` is searched first. `key` is where models.toml has the name, for messages.
    """
    module, _, attribute = name.partition(":")
    if str(home) not in sys.path:
        sys.path.insert(0, str(home))
    try:
        return getattr(import_module(module), attribute)
    except SystemExit:
        advice = 'It exits when it is imported. Put its script under `if __name__ == "__main__":`.'
        raise Unjudged(f"{key}: cannot import {name}", [advice], blocking=True) from None
    except Exception as error:
        advice = "Modules are looked for beside models.toml, then on sys.path."
        title = f"{key}: cannot import {name}"
        raise Unjudged(title, [brief(error), advice], blocking=True) from None
