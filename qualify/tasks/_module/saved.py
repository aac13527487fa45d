"""Tells what kind of saved model a file holds, and loads it. Loading can run the file's code."""

import mmap
import re
import zipfile
from enum import Enum
from pathlib import Path
from typing import Any

_STATE_KEYS = ("state_dict", "model_state_dict", "model")
_IN_EVERY_MODULE = b"_forward_hooks"
_OF_ULTRALYTICS = b"ultralytics.nn.tasks"


class Kind(Enum):
    """Each value is how a message names that kind of file."""

    PROGRAM = "a program saved by torch.export"
    TORCHSCRIPT = "a TorchScript module"
    PICKLE = "a pickled module"
    ULTRALYTICS = "an Ultralytics model"
    WEIGHTS = "weights without their network"


def kind_of(path: Path) -> Kind:
    """What the file holds, judged from its bytes with none of its code run."""
    if path.is_dir() or not path.stat().st_size:
        return Kind.WEIGHTS
    if not zipfile.is_zipfile(path):
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _kind_of_pickle(data)
    with zipfile.ZipFile(path) as archive:
        names = {name.partition("/")[2] or name: name for name in archive.namelist()}
        if "archive_format" in names or "serialized_exported_program.json" in names:
            return Kind.PROGRAM
        if "constants.pkl" in names:
            return Kind.TORCHSCRIPT
        return _kind_of_pickle(archive.read(names["data.pkl"]) if "data.pkl" in names else b"")


def _kind_of_pickle(data: bytes | mmap.mmap) -> Kind:
    if data.find(_IN_EVERY_MODULE) < 0:
        return Kind.WEIGHTS
    return Kind.ULTRALYTICS if data.find(_OF_ULTRALYTICS) >= 0 else Kind.PICKLE


def load_pickle(path: Path) -> Any:
    """The module in a file that `torch.save` wrote, alone or in a dict."""
    import torch

    try:
        found = torch.load(path, "cpu", weights_only=False)
    except (AttributeError, ModuleNotFoundError) as error:
        missing = re.search(r"(attribute|module named) '([^']+)'", str(error))
        if not missing:
            raise
        raise ValueError(
            f"it needs {missing[2]}, which cannot be imported here. Put its module beside "
            "models.toml, or its folder in `options.import_from`. For a class that a script or a "
            "notebook defines, call qualify.check(model, inputs) there"
        ) from None
    if not isinstance(found, dict):
        return unwrapped(found)
    modules = {key: value for key, value in found.items() if isinstance(value, torch.nn.Module)}
    if len(modules) != 1:
        held = ", ".join(map(str, modules)) or "none at its top"
        raise ValueError(f"it must hold one module, and holds {held}. Save the one that ships")
    return unwrapped(*modules.values())


def unwrapped(model: Any) -> Any:
    """The model itself, from inside `torch.compile` or a wrapper for several GPUs."""
    import torch

    if isinstance(model, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    if type(model).__name__ == "OptimizedModule":
        return unwrapped(model._orig_mod)
    return model


def load_weights(model: Any, path: Path) -> list[str]:
    """Put a state dict into the model, and return the names of the weights that it lacks."""
    import torch
    from safetensors.torch import load_file

    file = path / "model.safetensors" if path.is_dir() else path
    if file.suffix == ".safetensors":
        state = load_file(file)
    else:
        state = torch.load(file, "cpu", weights_only=True)
    for key in _STATE_KEYS:
        if isinstance(state.get(key), dict):
            state = state[key]
    weights = model.state_dict()
    # Lightning, DataParallel and torch.compile each put a prefix before every name.
    while not weights.keys() & state.keys() and any("." in name for name in state):
        state = {name.partition(".")[2]: value for name, value in state.items()}
    if not weights.keys() & state.keys():
        raise ValueError("none of its weights has a name that the network knows")
    missing = model.load_state_dict(state, strict=False).missing_keys
    loaded = {weights[name].data_ptr() for name in weights if name not in missing}
    return [
        name for name in missing if weights[name].data_ptr() not in loaded
    ]  # Or else it is tied.
