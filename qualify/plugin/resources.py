"""The cores and memory that this process may really use."""

import math
import os
from pathlib import Path

import psutil

BYTES_PER_WORKER = 3e9
_CGROUP = Path("/sys/fs/cgroup")


def _numbers(root: Path, *names: str) -> list[int]:
    """The files' numbers, or none if a file is absent or says "max"."""
    try:
        return [int(word) for name in names for word in (root / name).read_text().split()]
    except (OSError, ValueError):
        return []


def usable_cores(root: Path = _CGROUP) -> int:
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    quota = _numbers(root, "cpu.max") or _numbers(
        root, "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"
    )
    if len(quota) == 2 and quota[0] > 0:
        cores = min(cores, math.ceil(quota[0] / quota[1]))
    return cores


def affordable_workers(root: Path = _CGROUP) -> int:
    # The cgroup's own usage counts page cache, so only its limit is read.
    limit = _numbers(root, "memory.max") or _numbers(root, "memory/memory.limit_in_bytes")
    memory = min([psutil.virtual_memory().available, *limit])
    return max(1, min(usable_cores(root), int(memory // BYTES_PER_WORKER)))
