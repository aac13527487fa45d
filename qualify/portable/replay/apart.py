"""Runs a function in a forked process, so that its memory, variables and aborts stay there.

The replay builds engines this way, since the builder's memory must not count as the model's.
"""

from __future__ import annotations

import json
from typing import Callable

from ..children import Bounds, Child
from ..runners.runner import MachineFault, RuntimeFault

BOUNDS = Bounds(seconds=6 * 3600)  # A large build on a small Jetson takes hours.


def run_apart(name: str, work: Callable[[], object]) -> None:
    """Call `work` in a child process that messages call `name`, and wait for it.

    A `RuntimeFault` in it is raised here again, and any other error as a `MachineFault`. If the
    child dies or is stopped, `ChildFailure` is raised. CUDA must not have started in the caller.
    """
    with Child(name, BOUNDS) as child:
        fault_file = child.folder / "fault.json"

        def record_fault(message: str, blames_machine: bool) -> None:
            fault_file.write_text(json.dumps([blames_machine, message]))

        def work_and_record_fault() -> None:
            try:
                work()
            except RuntimeFault as fault:
                record_fault(str(fault), blames_machine=isinstance(fault, MachineFault))
            except Exception as error:  # Such as a full disk, which says nothing of the file.
                record_fault(f"{type(error).__name__}: {error}", blames_machine=True)

        child.fork(work_and_record_fault, keep_streams=True)
        child.wait()
        if fault_file.exists():
            blames_machine, message = json.loads(fault_file.read_text())
            if blames_machine:
                raise MachineFault(message)
            raise RuntimeFault(message)
