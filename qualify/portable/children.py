"""The one way to run a child process: bounded, ended with its parent, and with a typed failure.

    with Child("The exporter", Bounds(seconds=600)) as child:
        child.run(command)
        child.wait()  # Raises ChildFailure unless it exits with status 0.

A watchdog thread kills a child that takes too long, takes too much memory or stops working. A
child that is killed gives no result, so the bounds can make a run `incomplete`, but they cannot
change what is found.
"""

from __future__ import annotations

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

from .logs import giving_up, log_giving_up
from .resources import memory_limit, usage_of

WATCHDOG_VARIABLE = "QUALIFY_WATCHDOG_SECONDS"
MOST_IDLE_SECONDS = 120.0
# Less processor time than this is not work: a hung child may still print its progress.
_LEAST_CPU_SECONDS = 0.2
_POLL_SECONDS = 0.02
_POLLS_BETWEEN_MEASUREMENTS = 25  # Measuring a child's usage reads all of /proc.
_MOST_LETTERS_QUOTED = 300  # Of the last line that a failed child printed.
_PR_SET_PDEATHSIG = 1  # Linux's prctl option that sends a process a signal when its parent dies.


class Bounds(NamedTuple):
    """The most time and memory that a child may take, together with its descendants."""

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
    """One child process, with its watchdog and a temporary `folder`.

    Start it once, with `run`, `connect` or `fork`, and then call `wait`. Closing it kills the
    process and deletes `folder`. `name` is what a failure's message calls it.
    """

    def __init__(self, name: str, bounds: Bounds) -> None:
        self._name = name
        self._most_seconds = watchdog_seconds() or bounds.seconds
        self._most_bytes = bounds.memory_share * memory_limit()
        self._scratch = tempfile.TemporaryDirectory()
        self.folder = Path(self._scratch.name)  # For what the child is given, and hands back.
        self._log = self.folder / "output"
        self._log.touch()
        self._process: Any = None
        # Set when the watchdog decides to kill the child: why, and the same in words.
        self._stop_reason: tuple[Ending, str] | None = None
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
        variables = {**os.environ, **environment}
        with open(self._log, "ab") as log:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=variables,
                start_new_session=True,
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
        parent = os.getpid()
        pid = os.fork()
        if pid == 0:
            _work_and_exit(work, parent, None if keep_streams else self._log)
        self._process = _Fork(pid)
        self._watchdog.start()

    def is_running(self, wait_seconds: float = 0) -> bool:
        """Return whether the child still runs, after waiting up to this long for it to end."""
        self._watchdog.join(wait_seconds)
        return self._watchdog.is_alive()

    def wait(self) -> None:
        """Return when the child has ended well. Raise `ChildFailure` if it ends otherwise."""
        self._watchdog.join()
        status = self._process.poll()
        if status:
            ending, how = self._stop_reason or (Ending.DIED, _describe_exit(status))
            last_line = self.output.strip().rpartition("\n")[2]
            raise ChildFailure(self._name, ending, how, last_line[-_MOST_LETTERS_QUOTED:])

    @property
    def output(self) -> str:
        """What the child has printed so far, on either stream."""
        return self._log.read_text(encoding="utf-8", errors="replace")

    def close(self) -> None:
        """Kill the child if it still runs, and delete its folder."""
        self._closing.set()
        if self._process:
            # A child of low priority may get no core to die on, so it is not waited for long.
            self._watchdog.join(1)
        if self._process and self._process.stdin:
            try:  # noqa: SIM105
                self._process.stdin.close()
            except BrokenPipeError:
                pass  # The child has gone, so nobody is left to read the rest of its input.
        with giving_up("deleting a child process's folder", OSError):
            self._scratch.cleanup()

    def __enter__(self) -> Child:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _watch(self) -> None:
        """Be the watchdog: return when the child ends, or kill it when it is past a bound."""
        # Time is counted in polls, so that a run that was suspended is not taken to have hung.
        polls = 0
        last_busy_seconds = 0.0
        last_cpu_seconds = 0.0
        while self._process.poll() is None:
            if self._closing.wait(_POLL_SECONDS) or self._stop_reason:
                self._kill()
                return
            polls += 1
            seconds = polls * _POLL_SECONDS
            if seconds > self._most_seconds:
                self._stop_reason = Ending.OVERRAN, f"took over {self._most_seconds:g} s"
            if self._has_progressed.is_set():
                self._has_progressed.clear()
                last_busy_seconds = seconds
            if polls % _POLLS_BETWEEN_MEASUREMENTS != 1:
                continue
            usage = usage_of(self._process.pid)
            if usage is None:
                continue
            if abs(usage.cpu_seconds - last_cpu_seconds) > _LEAST_CPU_SECONDS:
                last_busy_seconds = seconds
                last_cpu_seconds = usage.cpu_seconds
            if usage.memory_bytes > self._most_bytes:
                gigabytes = self._most_bytes / 2**30
                self._stop_reason = Ending.OUT_OF_MEMORY, f"took over {gigabytes:.1f} GB of memory"
            elif seconds - last_busy_seconds > MOST_IDLE_SECONDS:
                how = f"hung, and did no work for {MOST_IDLE_SECONDS:g} s"
                self._stop_reason = Ending.HUNG, how

    def _kill(self) -> None:
        """Kill the child and all its descendants, and wait for the child to end."""
        usage = usage_of(self._process.pid)
        pids = usage.pids if usage else [self._process.pid]
        for pid in pids:
            try:
                os.kill(pid, signal.SIGKILL)
            except ProcessLookupError:
                continue  # It has ended by itself since it was listed.
        self._process.wait()


def output_of(command: Sequence[str]) -> str | None:
    """Return a quick command's standard output, or None if it is not installed or fails."""
    try:
        with Child(command[0], Bounds(seconds=600)) as child:
            child.run(["sh", "-c", 'exec "$@" 2>/dev/null', "sh", *command])
            child.wait()
            return child.output
    except (OSError, ChildFailure) as error:
        log_giving_up(f"running {command[0]}", error)
        return None


def watchdog_seconds() -> int:
    """Return the time that the user allows every child, or 0 to leave each its own bound."""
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
    """A forked process, with as much of the interface of `subprocess.Popen` as `Child` uses."""

    stdin = None

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._status: int | None = None

    def poll(self) -> int | None:
        return self.wait(os.WNOHANG)

    def wait(self, options: int = 0) -> int | None:
        """Return the exit status, which is negative for a signal, or None if it still runs."""
        if self._status is None:
            ended_pid, status = os.waitpid(self.pid, options)
            if ended_pid:
                signalled = os.WIFSIGNALED(status)
                self._status = -os.WTERMSIG(status) if signalled else os.WEXITSTATUS(status)
        return self._status


def _work_and_exit(work: Callable[[], object], parent: int, log: Path | None) -> NoReturn:
    """Be the forked child: do `work`, and exit without running any of the parent's clean-up."""
    status = 1
    try:
        gc.freeze()  # Collecting the parent's onnxruntime session would wait for its threads.
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's would wait for a whole build.
        # `end_with_parent` would start a thread, and this process may fork in its turn.
        _ask_to_die_with_parent()
        if os.getppid() != parent:  # The parent died before that request took effect.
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


def _describe_exit(status: int) -> str:
    """Return a failed exit status in words, such as "died of SIGKILL"."""
    if status > 0:
        return f"exited with status {status}"
    names = {member.value: member.name for member in signal.Signals}
    return f"died of {names.get(-status, f'signal {-status}')}"
