"""What this machine lets a process use, and what a process and its descendants do use.

Both are read from Linux's /proc and /sys. Elsewhere there is no cgroup, and no usage is known.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

CGROUP = Path("/sys/fs/cgroup")
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_TICKS_A_SECOND = os.sysconf("SC_CLK_TCK")


class Usage(NamedTuple):
    """What a process and all its descendants use."""

    pids: list[int]
    cpu_seconds: float
    memory_bytes: int


def numbers_in(folder: Path, *names: str) -> list[int]:
    """The numbers in these files. The list is empty if a file is absent or says "max"."""
    try:
        return [int(word) for name in names for word in (folder / name).read_text().split()]
    except (OSError, ValueError):
        return []


def memory_limit(root: Path = CGROUP) -> int:
    """The bytes that this process may use: the machine's, or the least limit of its cgroups."""
    limits = [_PAGE_BYTES * os.sysconf("SC_PHYS_PAGES")]
    own_groups = [line.split(":", 2)[-1] for line in _read("/proc/self/cgroup").splitlines()]
    for group in map(Path, ["/", *own_groups]):
        for level in (group, *group.parents):
            limits += numbers_in(root / level.relative_to("/"), "memory.max")
            limits += numbers_in(root / "memory" / level.relative_to("/"), "memory.limit_in_bytes")
    return min(limits)


def usage_of(pid: int) -> Usage | None:
    """The usage of this process and its descendants, or None where /proc does not show it."""
    stats = {}
    for folder in Path("/proc").glob("[0-9]*"):
        # The fields follow the command's name, which may hold spaces and brackets.
        fields = _read(folder / "stat").rpartition(")")[2].split()
        if fields:
            stats[int(folder.name)] = fields
    if pid not in stats:
        return None
    family = [pid]
    for member in family:
        family += [other for other, fields in stats.items() if int(fields[1]) == member]
    ticks = sum(int(count) for member in family for count in stats[member][11:15])
    return Usage(family, ticks / _TICKS_A_SECOND, sum(map(_private_bytes, family)))


def _private_bytes(pid: int) -> int:
    """Resident memory without mapped files, which the system can take back at any time."""
    pages = numbers_in(Path(f"/proc/{pid}"), "statm")
    return (pages[1] - pages[2]) * _PAGE_BYTES if pages else 0


def _read(path: str | Path) -> str:
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""
