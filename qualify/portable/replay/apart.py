"""Runs one step in a process of its own, so that its memory, variables and aborts stay there."""

from __future__ import annotations

import json
from typing import Callable

from ..children import Bounds, Child
from ..runners.runner import MachineFault, RuntimeFault

BOUNDS = Bounds(seconds=6 * 3600)  # A large build on a small module takes hours.


def run_apart(name: str, step: Callable[[], object]) -> None:
    """Raises the step's own `RuntimeFault`, or `ChildFailure` if it dies or is stopped.

    CUDA must not have started in the caller.
    """
    with Child(name, BOUNDS) as child:
        note = child.folder / "fault.json"

        def work() -> None:
            try:
                step()
            except RuntimeFault as fault:
                note.write_text(json.dumps([isinstance(fault, MachineFault), str(fault)]))
            except Exception as error:  # Such as a full disk. The runtime's own are faults.
                note.write_text(json.dumps([True, f"{type(error).__name__}: {error}"]))

        child.fork(work, keep_streams=True)
        child.wait()
        if note.exists():
            of_the_machine, message = json.loads(note.read_text())
            raise (MachineFault if of_the_machine else RuntimeFault)(message)
