"""Finds out which Jetson this machine is, if any, and which software release it runs.

L4T (Linux for Tegra) is a Jetson's operating system, with versions such as 36.4.3. JetPack is
NVIDIA's name for an L4T together with its CUDA and TensorRT, with versions such as 6.2.
"""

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
    """What a machine says of itself. A fact that it does not tell is None."""

    jetson: bool
    l4t: str | None
    jetpack: str | None
    module: str | None  # Its family, such as "Orin Nano".
    module_name: str | None  # Such as "orin-nano-8gb".
    memory_mb: int
    board: str | None
    architecture: str


def is_release(l4t: str, prefix: str) -> bool:
    """Return whether an L4T version starts with these whole numbers, as 36.4.3 does with 36.4."""
    return f"{l4t}.".startswith(f"{prefix}.")


def _version_numbers(l4t: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", l4t)))


def jetpack_of(l4t: str) -> str | None:
    """Return the JetPack that this L4T is, or is a later patch of, or None if it is unknown."""
    version = _version_numbers(l4t)
    same_major = [first_l4t for first_l4t in _JETPACKS if first_l4t[:1] == version[:1]]
    reached = [first_l4t for first_l4t in same_major if first_l4t <= version]
    return _JETPACKS[max(reached)] if reached else None


def is_later_patch(l4t: str, known: str) -> bool:
    """Return whether `l4t` is newer than the L4T `known`, and of the same JetPack."""
    same_jetpack = jetpack_of(l4t) is not None and jetpack_of(l4t) == jetpack_of(known)
    return same_jetpack and _version_numbers(l4t) > _version_numbers(known)


def identify(root: Path = Path("/")) -> Machine:
    """Return a description of this machine, from the system's files under `root`."""
    l4t = _installed_l4t(root)
    board = _device_tree(root, "model")
    compatible = _device_tree(root, "compatible")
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
    """Return one property of the device tree, from /proc or else /sys, or "" if there is none."""
    in_sys = root / "sys/firmware/devicetree/base" / key
    return _read(root / "proc/device-tree" / key) or _read(in_sys)


def _installed_l4t(root: Path) -> str:
    """Return the L4T version from its release file or else its package, or "" if there is none."""
    match = re.match(r"# R(\d+) .*?REVISION: ([\d.]+)", _read(root / "etc/nv_tegra_release"))
    if match:
        return ".".join(match.groups())
    query = ["dpkg-query", "--show", "--showformat=${Version}", "nvidia-l4t-core"]
    package_version = output_of(query) or ""
    return package_version.split("-")[0]


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip("\0\n ")
    except OSError:
        return ""  # A machine that is not a Jetson lacks most of these files.
