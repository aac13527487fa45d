"""Runs one step in a process of its own, so that its memory, variables and aborts stay there."""

from __future__ import annotations

import os
import signal
from typing import Callable

from ..runners.runner import MachineFault, RuntimeFault


def run_apart(name: str, step: Callable[[], object]) -> None:
    """Raises RuntimeFault unless the step ends well. CUDA must not have started in the caller."""
    reading, writing = os.pipe()
    child = os.fork()  # multiprocessing lets a daemon have no children.
    if not child:
        status = 1
        try:
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's would wait for a whole build.
            step()
            status = 0
        except RuntimeFault as fault:
            status = os.EX_UNAVAILABLE if isinstance(fault, MachineFault) else 1
            os.write(writing, str(fault).encode(errors="replace"))
        except Exception as error:
            os.write(writing, f"{type(error).__name__}: {error}".encode(errors="replace"))
        finally:
            os._exit(status)
    os.close(writing)
    with open(reading, errors="replace", encoding="utf-8") as pipe:
        message = pipe.read().strip()
    ended = os.waitpid(child, 0)[1]
    if os.WIFSIGNALED(ended):
        cause = signal.Signals(os.WTERMSIG(ended)).name
        hint = "Memory may have run out." if cause == "SIGKILL" else "See runtime_log."
        raise RuntimeFault(f"{name} died of {cause}. {hint}")
    if ended:
        status = os.WEXITSTATUS(ended)
        kind = MachineFault if status == os.EX_UNAVAILABLE else RuntimeFault
        raise kind(message or f"{name} exited with status {status}.")
