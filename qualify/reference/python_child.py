"""Hands a job to one of qualify's modules in a new interpreter, which loads its own model.

A fork would be quicker, but it can hang on a lock that another thread held.
"""

import os
import pickle
import sys
from pathlib import Path
from typing import Any

from qualify.portable.children import Child, end_with_parent

_JOB_VARIABLE = "QUALIFY_CHILD_JOB"
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",  # The other cores compute references meanwhile.
    "PYTHONHASHSEED": "0",  # Models loop over sets, which would reorder the nodes.
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # It copies the weights often: fewer page faults.
}


def start_module(child: Child, module: str, *job: object) -> None:
    """Run `python -m module` as the child. It gets `job` from `take_job`."""
    file = child.folder / "job.pickle"
    file.write_bytes(pickle.dumps((sys.path, job)))
    child.run([sys.executable, "-P", "-m", module], _ENVIRONMENT | {_JOB_VARIABLE: str(file)})


def take_job() -> tuple[Any, ...]:
    """The parent's job. From here on, the child imports as its parent does, and ends with it."""
    end_with_parent()
    sys.path[:], job = pickle.loads(Path(os.environ[_JOB_VARIABLE]).read_bytes())
    return job
