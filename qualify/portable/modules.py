"""A table of NVIDIA's Jetson modules, and how to tell which of them a machine is.

A module is the computer itself, which plugs into a carrier board. The table has each one's GPU,
its memory and the releases of L4T, Jetson's Linux, that it runs.

The GPUs, part numbers and memory are from rbonghi/jetson_stats (jtop/core/jetson_variables.py) and
Ultralytics' Jetson guide. The releases are from those and from dusty-nv/jetson-containers. That
Orin runs JetPack 7.2 is from TensorRT's issue 4832. None of it has been read from a device here.
"""

from __future__ import annotations

from typing import NamedTuple


class Chip(NamedTuple):
    """What the modules of one generation share."""

    name: str  # As the device tree has it.
    compute_capability: str
    l4t_majors: tuple[int, ...]
    formats: tuple[str, ...]  # The quantised formats that its GPU runs.
    # Whether GPU memory counts in a process's resident size.
    # On Thor, CUDA's allocations bypass nvmap (rbonghi/jetson_stats, pull request 849).
    gpu_memory_is_resident: bool = True


_MAXWELL = Chip("tegra210", "5.3", (32,), ())
_PASCAL = Chip("tegra186", "6.2", (32,), ())
_XAVIER = Chip("tegra194", "7.2", (32, 35), ("int8",))
_ORIN = Chip("tegra234", "8.7", (35, 36, 39), ("int8", "int4"))
THOR = Chip(
    "tegra264", "11.0", (38, 39), ("int8", "int4", "fp8", "fp4"), gpu_memory_is_resident=False
)


class Module(NamedTuple):
    """One Jetson product, such as the Orin Nano with 8 GB."""

    family: str  # As the board's name has it.
    memory_gb: int  # The CPU and the GPU share it.
    chip: Chip
    part_numbers: tuple[str, ...]

    @property
    def name(self) -> str:
        """The name by which `modules` in models.toml knows it, such as "orin-nano-8gb"."""
        return f"{self.family.lower().replace(' ', '-')}-{self.memory_gb}gb"


# A family whose name is part of another's comes after that one.
_ALL = (
    Module("Orin Nano", 4, _ORIN, ("p3767-0004",)),
    Module("Orin Nano", 8, _ORIN, ("p3767-0003", "p3767-0005")),
    Module("Orin NX", 8, _ORIN, ("p3767-0001",)),
    Module("Orin NX", 16, _ORIN, ("p3767-0000",)),
    Module("AGX Orin", 32, _ORIN, ("p3701-0004",)),
    Module("AGX Orin", 64, _ORIN, ("p3701-0005",)),
    Module("AGX Thor", 128, THOR, ("p3834-0008",)),
    Module("Xavier NX", 8, _XAVIER, ("p3668-0000", "p3668-0001")),
    Module("Xavier NX", 16, _XAVIER, ("p3668-0003",)),
    Module("AGX Xavier", 16, _XAVIER, ("p2888-0001",)),
    Module("AGX Xavier", 32, _XAVIER, ("p2888-0004",)),
    Module("AGX Xavier", 64, _XAVIER, ("p2888-0005",)),
    Module("TX2", 4, _PASCAL, ("p3489-0888",)),
    Module("TX2", 8, _PASCAL, ("p3310-1000",)),
    Module("Nano", 2, _MAXWELL, ("p3448-0003",)),
    Module("Nano", 4, _MAXWELL, ("p3448-0000",)),
)
MODULES = {module.name: module for module in _ALL}
_LEAST_VISIBLE_SHARE = 0.75  # Firmware keeps the rest of the memory from Linux.


def family_of(board: str, compatible: str) -> str | None:
    """Return the module's family, such as "Orin Nano", or None if it cannot be told.

    `board` and `compatible` are the device tree's properties `model` and `compatible`. A part
    number is trusted first, since the board's name may be that of the carrier.
    """
    by_part_number = _with_part_number(compatible)
    if by_part_number:
        return by_part_number.family
    for module in _ALL:
        if module.family in board:
            return module.family
    return None


def module_of(board: str, compatible: str, visible_gb: float) -> Module | None:
    """Return the one module that fits a device tree and the memory that Linux shows, or None."""
    family = family_of(board, compatible)
    if family:
        candidates = [module for module in _ALL if module.family == family]
    else:
        candidates = [module for module in _ALL if module.chip.name in compatible]
    with_this_memory = [
        module
        for module in candidates
        if _LEAST_VISIBLE_SHARE * module.memory_gb < visible_gb <= module.memory_gb
    ]
    # Modules that differ only in memory can share a device tree, so the memory settles it.
    if len(with_this_memory) == 1:
        return with_this_memory[0]
    if len(candidates) == 1:
        return candidates[0]
    return _with_part_number(compatible)


def _with_part_number(compatible: str) -> Module | None:
    for module in _ALL:
        if any(number in compatible for number in module.part_numbers):
            return module
    return None
