"""The one way to run a child process: bounded, ended with its parent, and with a typed failure.

The bounds are only a watchdog. A child that is stopped gives no result, so they can make a run
`incomplete`, but they cannot change what is found.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from enum import Enum
from pathlib import Path
from typing import IO, Any, Callable, Mapping, NamedTuple, NoReturn, Sequence

from .resources import memory_limit, usage_of

WATCHDOG_VARIABLE = "QUALIFY_WATCHDOG_SECONDS"
MOST_IDLE_SECONDS = 120.0
_LEAST_CPU_SECONDS = 0.2  # A hung child may still have a thread that prints its progress.
_POLL_SECONDS = 0.02
_POLLS_BETWEEN_LOOKS = 25
_PR_SET_PDEATHSIG = 1


class Bounds(NamedTuple):
    seconds: float
    memory_share: float = 0.95  # Of the machine's memory, or of the cgroup's limit.


class Ending(Enum):
    """Why a child gave no result. Each value says what to do about it."""

    DIED = "If the system killed it, free some memory or disk, and run again."
    HUNG = "It was waiting for something, such as a lock, a network or a prompt. Run again."
    OVERRAN = f"If it needs longer, set {WATCHDOG_VARIABLE}."
    OUT_OF_MEMORY = "Free some memory, run fewer workers, or use a larger machine."


class ChildFailure(Exception):
    """A child did not finish. That says nothing about the file that it was working on."""

    def __init__(self, name: str, ending: Ending, how: str, last_line: str = "") -> None:
        super().__init__(f"{name} did not finish: it {how}")
        self.ending = ending
        self.facts = [last_line, ending.value] if last_line else [ending.value]


class Child:
    """Start it once, and then call `wait`. Closing it stops it, and deletes `folder`."""

    def __init__(self, name: str, bounds: Bounds) -> None:
        self._name = name
        self._most_seconds = watchdog_seconds() or bounds.seconds
        self._most_bytes = bounds.memory_share * memory_limit()
        self._scratch = tempfile.TemporaryDirectory()
        self.folder = Path(self._scratch.name)  # For what the child is given, and hands back.
        self._log = self.folder / "output"
        self._log.touch()
        self._process: Any = None
        self._stopped: tuple[Ending, str] | None = None
        self._closing = threading.Event()
        self._has_progressed = threading.Event()
        self._watchdog = threading.Thread(target=self._watch, name="qualify watchdog", daemon=True)

    def run(self, command: Sequence[str], environment: Mapping[str, str] | None = None) -> None:
        """Start a program. One of qualify's own must call `end_with_parent` first."""
        variables = {**os.environ, **(environment or {})}
        with open(self._log, "ab") as log:
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=variables
            )
        self._watchdog.start()

    def connect(
        self, command: Sequence[str], environment: Mapping[str, str]
    ) -> tuple[IO[bytes], IO[bytes]]:
        """Start a program that ends when its input does. Returns its input and its output.

        It has no terminal, so neither it nor its own children can prompt there.
        """
        variables, pipe = {**os.environ, **environment}, subprocess.PIPE
        with open(self._log, "ab") as log:
            self._process = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=log, env=variables, start_new_session=True
            )
        self._watchdog.start()
        return self._process.stdin, self._process.stdout

    def note_progress(self) -> None:
        """Say that the child has not hung, although it may use no processor time."""
        self._has_progressed.set()

    def fork(self, work: Callable[[], object], keep_streams: bool = False) -> None:
        """Do `work` in a copy of this process. What it prints goes to `output` by default.

        Only the replay may call this, which has no other thread at that time.
        """
        parent, pid = os.getpid(), os.fork()
        if not pid:
            _work_and_exit(work, parent, None if keep_streams else self._log)
        self._process = _Fork(pid)
        self._watchdog.start()

    def is_running(self, wait_seconds: float = 0) -> bool:
        self._watchdog.join(wait_seconds)
        return self._watchdog.is_alive()

    def wait(self) -> None:
        """Return when the child has ended well. Raise `ChildFailure` if it ends otherwise."""
        self._watchdog.join()
        status = self._process.poll()
        if status:
            ending, how = self._stopped or (Ending.DIED, _death(status))
            last_line = self.output.strip().rpartition("\n")[2]
            raise ChildFailure(self._name, ending, how, last_line[-300:])

    @property
    def output(self) -> str:
        """What the child has printed so far, on either stream."""
        return self._log.read_text(encoding="utf-8", errors="replace")

    def close(self) -> None:
        self._closing.set()
        if self._process:
            # A child of low priority may get no core to die on, so it is not waited for long.
            self._watchdog.join(1)
        if self._process and self._process.stdin:
            with contextlib.suppress(BrokenPipeError):
                self._process.stdin.close()
        with contextlib.suppress(OSError):
            self._scratch.cleanup()

    def __enter__(self) -> Child:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _watch(self) -> None:
        # Time is counted in polls, so that a run that was suspended is not taken to have hung.
        polls, busy_at, cpu_seconds = 0, 0.0, 0.0
        while self._process.poll() is None:
            if self._closing.wait(_POLL_SECONDS) or self._stopped:
                self._kill()
                return
            polls += 1
            seconds = polls * _POLL_SECONDS
            if seconds > self._most_seconds:
                self._stopped = Ending.OVERRAN, f"took over {self._most_seconds:g} s"
            if self._has_progressed.is_set():
                self._has_progressed.clear()
                busy_at = seconds
            usage = usage_of(self._process.pid) if polls % _POLLS_BETWEEN_LOOKS == 1 else None
            if usage is None:
                continue
            if abs(usage.cpu_seconds - cpu_seconds) > _LEAST_CPU_SECONDS:
                busy_at, cpu_seconds = seconds, usage.cpu_seconds
            if usage.memory_bytes > self._most_bytes:
                gigabytes = self._most_bytes / 2**30
                self._stopped = Ending.OUT_OF_MEMORY, f"took over {gigabytes:.1f} GB of memory"
            elif seconds - busy_at > MOST_IDLE_SECONDS:
                self._stopped = Ending.HUNG, f"hung, and did no work for {MOST_IDLE_SECONDS:g} s"

    def _kill(self) -> None:
        usage = usage_of(self._process.pid)
        for pid in usage.pids if usage else [self._process.pid]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self._process.wait()


def output_of(command: Sequence[str]) -> str | None:
    """What a quick command prints, or None if it is not installed or does not end well."""
    try:
        with Child(command[0], Bounds(seconds=600)) as child:
            child.run(["sh", "-c", 'exec "$@" 2>/dev/null', "sh", *command])
            child.wait()
            return child.output
    except (OSError, ChildFailure):
        return None


def watchdog_seconds() -> int:
    """The time that the user allows every child, or 0 to leave each its own."""
    written = os.environ.get(WATCHDOG_VARIABLE) or "0"
    if not written.isdecimal():
        raise OSError(f"{WATCHDOG_VARIABLE} must be a whole number of seconds, not {written!r}.")
    return int(written)


def end_with_parent(pipe: int = 0) -> None:
    """End this program when its parent ends. The parent holds the other end of `pipe` open."""
    _ask_to_die_with_parent()

    def exit_when_closed() -> None:
        os.read(pipe, 1)
        os._exit(1)

    threading.Thread(target=exit_when_closed, daemon=True).start()


def _ask_to_die_with_parent() -> None:
    if sys.platform == "linux":  # This works even while a library holds Python's lock.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


class _Fork:
    """As much of `subprocess.Popen` as `Child` uses."""

    stdin = None

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._status: int | None = None

    def poll(self) -> int | None:
        return self.wait(os.WNOHANG)

    def wait(self, options: int = 0) -> int | None:
        if self._status is None:
            ended, status = os.waitpid(self.pid, options)
            if ended:
                signalled = os.WIFSIGNALED(status)
                self._status = -os.WTERMSIG(status) if signalled else os.WEXITSTATUS(status)
        return self._status


def _work_and_exit(work: Callable[[], object], parent: int, log: Path | None) -> NoReturn:
    status = 1
    try:
        gc.freeze()  # Collecting the parent's onnxruntime session would wait for its threads.
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's would wait for a whole build.
        _ask_to_die_with_parent()  # It starts no thread, since it may fork in its turn.
        if os.getppid() != parent:
            raise SystemExit
        if log:
            descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
            os.dup2(descriptor, 1)
            os.dup2(descriptor, 2)
        work()
        status = 0
    except BaseException:
        os.write(2, traceback.format_exc().encode(errors="replace"))
    finally:
        os._exit(status)


def _death(status: int) -> str:
    if status > 0:
        return f"exited with status {status}"
    names = {known.value: known.name for known in signal.Signals}
    return f"died of {names.get(-status, f'signal {-status}')}"
