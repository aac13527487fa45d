"""Which Jetson this is, if any."""

from __future__ import annotations

import platform
import re
from pathlib import Path
from typing import TypedDict

from .children import output_of
from .modules import family_of, module_of

# The first L4T of each JetPack.
_JETPACKS = {
    (32, 6): "4.6",
    (35, 1): "5.0",
    (35, 2): "5.1",
    (36, 2): "6.0",
    (36, 4): "6.1",
    (36, 4, 3): "6.2",
    (38, 2): "7.0",
    (38, 3): "7.1",
    (39, 2): "7.2",
}


class Machine(TypedDict):
    jetson: bool
    l4t: str | None
    jetpack: str | None
    module: str | None  # Its family, such as "Orin Nano".
    module_name: str | None  # Such as "orin-nano-8gb".
    memory_mb: int
    board: str | None
    architecture: str


def is_release(l4t: str, prefix: str) -> bool:
    return f"{l4t}.".startswith(f"{prefix}.")


def _numbers(l4t: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", l4t)))


def jetpack_of(l4t: str) -> str | None:
    """The JetPack that this L4T is, or is a later patch of."""
    numbers = _numbers(l4t)
    firsts = [first for first in _JETPACKS if first[:1] == numbers[:1] and first <= numbers]
    return _JETPACKS[max(firsts)] if firsts else None


def is_later_patch(l4t: str, known: str) -> bool:
    same = jetpack_of(l4t) is not None and jetpack_of(l4t) == jetpack_of(known)
    return same and _numbers(l4t) > _numbers(known)


def identify(root: Path = Path("/")) -> Machine:
    l4t = _l4t(root)
    board, compatible = _device_tree(root, "model"), _device_tree(root, "compatible")
    memory = re.search(r"MemTotal:\s*(\d+) kB", _read(root / "proc/meminfo"))
    megabytes = int(memory[1]) // 1024 if memory else 0
    module = module_of(board, compatible, megabytes / 1024)
    return {
        "jetson": bool(l4t),
        "l4t": l4t or None,
        "jetpack": jetpack_of(l4t),
        "module": module.family if module else family_of(board, compatible),
        "module_name": module.name if module else None,
        "memory_mb": megabytes,
        "board": board or None,
        "architecture": platform.machine(),
    }


def _device_tree(root: Path, key: str) -> str:
    in_sys = root / "sys/firmware/devicetree/base" / key
    return _read(root / "proc/device-tree" / key) or _read(in_sys)


def _l4t(root: Path) -> str:
    match = re.match(r"# R(\d+) .*?REVISION: ([\d.]+)", _read(root / "etc/nv_tegra_release"))
    if match:
        return ".".join(match.groups())
    query = ["dpkg-query", "--show", "--showformat=${Version}", "nvidia-l4t-core"]
    return (output_of(query) or "").split("-")[0]


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip("\0\n ")
    except OSError:
        return ""
