"""Keeps a child process from outliving the run, even a run that is killed."""

import gc
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable


def exit_with_parent() -> None:
    """For a program. The parent holds its stdin open, and writes nothing more to it."""
    _exit_after(lambda: os.read(sys.stdin.fileno(), 1))


def detach() -> None:
    """For a fork. It prints nothing into the run's output, and exits with its parent."""
    gc.freeze()  # Collecting the parent's onnxruntime session would wait for its threads for ever.
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    if parent := multiprocessing.parent_process():
        _exit_after(parent.join)


def _exit_after(wait: Callable[[], object]) -> None:
    threading.Thread(target=lambda: (wait(), os._exit(1)), daemon=True).start()
