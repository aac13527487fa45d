"""The cores and memory that this process may really use."""

import math
import os
from pathlib import Path

import psutil

from qualify.portable.resources import CGROUP, memory_limit, numbers_in

BYTES_PER_WORKER = 3e9


def usable_cores(root: Path = CGROUP) -> int:
    """The physical cores that the affinity and the cgroup under `root` allow."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    quota = numbers_in(root, "cpu.max") or numbers_in(
        root, "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"
    )
    if len(quota) == 2 and quota[0] > 0:
        cores = min(cores, math.ceil(quota[0] / quota[1]))
    return cores


def affordable_workers(root: Path = CGROUP) -> int:
    """How many xdist workers the cores and the free memory can serve."""
    # The cgroup's own usage counts page cache, so only its limit is read.
    memory = min(psutil.virtual_memory().available, memory_limit(root))
    return max(1, min(usable_cores(root), int(memory // BYTES_PER_WORKER)))
