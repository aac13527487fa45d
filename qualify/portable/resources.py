"""Measures how much memory a process may use, and what it and its descendants do use.

Both are read from Linux's /proc and /sys. Elsewhere there is no cgroup, and no usage is known.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

CGROUP = Path("/sys/fs/cgroup")
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_TICKS_A_SECOND = os.sysconf("SC_CLK_TCK")
# Positions in /proc/PID/stat, counted from the field after the command's name.
_PARENT_PID = 1
_CPU_TICKS = slice(11, 15)  # User and system time, of the process and of its finished children.


class Usage(NamedTuple):
    """The processor time and memory that a process and all its descendants use."""

    pids: list[int]
    cpu_seconds: float
    memory_bytes: int


def numbers_in(folder: Path, *names: str) -> list[int]:
    """Return the integers in these files, or an empty list if a file is absent or says "max"."""
    try:
        return [int(word) for name in names for word in (folder / name).read_text().split()]
    except (OSError, ValueError):
        return []  # Both are how Linux says that there is no limit, or no such process.


def memory_limit(root: Path = CGROUP) -> int:
    """Return the bytes that this process may use: the machine's, or its least cgroup limit."""
    limits = [_PAGE_BYTES * os.sysconf("SC_PHYS_PAGES")]
    cgroups = [line.split(":", 2)[-1] for line in _read("/proc/self/cgroup").splitlines()]
    for cgroup in map(Path, ["/", *cgroups]):
        for level in (cgroup, *cgroup.parents):
            relative = level.relative_to("/")
            limits += numbers_in(root / relative, "memory.max")  # cgroup v2
            limits += numbers_in(root / "memory" / relative, "memory.limit_in_bytes")  # cgroup v1
    return min(limits)


def usage_of(pid: int) -> Usage | None:
    """Return the usage of a process and its descendants, or None if /proc does not show it."""
    stats = _stats_by_pid()
    if pid not in stats:
        return None
    family = [pid]
    for member in family:  # The list grows as it is walked, so it reaches every descendant.
        family += [child for child, fields in stats.items() if int(fields[_PARENT_PID]) == member]
    ticks = sum(int(count) for member in family for count in stats[member][_CPU_TICKS])
    return Usage(family, ticks / _TICKS_A_SECOND, sum(map(_private_bytes, family)))


def _stats_by_pid() -> dict[int, list[str]]:
    """Return the fields of /proc/PID/stat that follow the command's name, for every process."""
    stats = {}
    for folder in Path("/proc").glob("[0-9]*"):
        # The command's name is in brackets, and may itself hold spaces and brackets.
        fields = _read(folder / "stat").rpartition(")")[2].split()
        if fields:
            stats[int(folder.name)] = fields
    return stats


def _private_bytes(pid: int) -> int:
    """Return a process's resident memory without mapped files, which the system can take back."""
    pages = numbers_in(Path(f"/proc/{pid}"), "statm")
    if not pages:
        return 0
    resident_pages = pages[1]
    shared_pages = pages[2]
    return (resident_pages - shared_pages) * _PAGE_BYTES


def _read(path: str | Path) -> str:
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""  # The process has ended, or this system has no /proc.
