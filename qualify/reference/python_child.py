"""Hands a job to one of qualify's modules in a new interpreter, which loads its own model.

The parent calls `start_module` and, once the child has ended, `relay_log`. The child's module calls
`take_job`. A fork would be quicker, but it can hang on a lock that another thread held.
"""

import logging
import os
import pickle
import sys
from pathlib import Path
from typing import Any

from qualify.portable.children import Child, end_with_parent
from qualify.portable.logs import LOGGER

_LOG_FILE = "log.txt"
_JOB_VARIABLE = "QUALIFY_CHILD_JOB"
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",  # The other cores compute references meanwhile.
    "PYTHONHASHSEED": "0",  # Models loop over sets, which would reorder the nodes.
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # It copies the weights often: fewer page faults.
}


def start_module(child: Child, module: str, *job: object) -> None:
    """Run `python -m module` as the child. There, `take_job` returns the values in `job`."""
    file = child.folder / "job.pickle"
    file.write_bytes(pickle.dumps((sys.path, LOGGER.getEffectiveLevel(), job)))
    child.run([sys.executable, "-P", "-m", module], _ENVIRONMENT | {_JOB_VARIABLE: str(file)})


def take_job() -> tuple[Any, ...]:
    """Return the job that the parent gave to `start_module`.

    From here on, the child imports and logs as its parent does, and ends when its parent ends.
    """
    end_with_parent()
    file = Path(os.environ[_JOB_VARIABLE])
    parents_path, log_level, job = pickle.loads(file.read_bytes())
    sys.path[:] = parents_path
    LOGGER.setLevel(log_level)
    LOGGER.addHandler(logging.FileHandler(file.with_name(_LOG_FILE), encoding="utf-8"))
    return job


def relay_log(child: Child) -> None:
    """Pass on what the child logged, so that it is shown like this process's own log."""
    file = child.folder / _LOG_FILE
    if file.is_file():
        for line in file.read_text(encoding="utf-8").splitlines():
            LOGGER.info("%s", line)
