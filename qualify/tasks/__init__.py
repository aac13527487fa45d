"""The built-in tasks, one file each. Their classes are public, to be subclassed."""

import pkgutil
import re
from importlib import import_module
from typing import Any

# A task's name in models.toml -> its class.
_CLASS_NAMES = {
    module.name.replace("_", "-"): module.name.title().replace("_", "")
    for module in pkgutil.iter_modules(__path__)
    if not module.ispkg
}
__all__ = list(_CLASS_NAMES.values())


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = re.sub(r"(?<=\D)(?=[A-Z])", "_", name).lower()
    return getattr(import_module(f"{__name__}.{module}"), name)
