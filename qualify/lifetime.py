"""Keeps a child process from outliving the run, even a run that is killed."""

import os
import sys
import threading


def exit_with_parent() -> None:
    """The parent holds this process's stdin open, and writes nothing more to it."""

    def wait() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()
