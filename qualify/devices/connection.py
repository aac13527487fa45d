"""One ssh connection to a device, with agent.py at its far end."""

import json
import shlex
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from qualify.devices import agent
from qualify.errors import ConfigError
from qualify.portable.children import Bounds, Child, ChildFailure, Ending
from qualify.portable.logs import giving_up

_BOUNDS = Bounds(seconds=24 * 3600)  # It may wait for other replays. Each has its own watchdog.
_LONGEST_MESSAGE = 1 << 20
# BatchMode makes a prompt an error. The other two undo settings that are meant for a login.
_OPTIONS = ("-T", "-oBatchMode=yes", "-oRemoteCommand=none", "-oClearAllForwardings=yes")
# On the device, this reads the agent from the connection, whatever Python it is.
_BOOTSTRAP = (
    "import sys; "
    'sys.version_info >= (3, 8) or sys.exit("The replay needs Python 3.8 or later."); '
    "exec(sys.stdin.buffer.read({}))"
)
_ADVICE = {
    "Host key verification failed": "Connect once with `ssh {}`, and check the device's key.",
    "Permission denied (": "qualify gives no password. Install a key with `ssh-copy-id {}`.",
    "not found": "Name the device's Python with --device-python.",
}


class DeviceTrouble(Exception):
    """The device gave no result. That says nothing about the file."""


def read_destinations(given: list[str]) -> list[str]:
    """The ssh destinations in the values of --device, which may hold several with commas."""
    names = [name.strip() for value in given for name in value.split(",")]
    for name in names:
        if not name or name.startswith("-") or not name.isprintable() or " " in name:
            example = "nano, user@192.168.55.1 or ssh://user@host:2222"
            raise ConfigError(f"--device: {name!r} is no ssh destination, such as {example}.")
    if names and not shutil.which("ssh"):
        raise ConfigError("--device needs `ssh` on the path. Install OpenSSH's client.")
    return list(dict.fromkeys(names))


class Connection:
    """An ssh process. Its methods raise `DeviceTrouble` if it fails. Closing it ends the replay."""

    def __init__(self, destination: str, python: str) -> None:
        self._destination = destination
        self._source = Path(agent.__file__).read_bytes()
        remote = shlex.join([python, "-c", _BOOTSTRAP.format(len(self._source))])
        self._child = Child("ssh", _BOUNDS)
        self._writer, self._reader = self._child.connect(
            ["ssh", *_OPTIONS, "--", destination, remote], {"SSH_ASKPASS_REQUIRE": "never"}
        )
        self._stage = "before the replay"

    def request(self, **request: Any) -> None:
        """Start the agent, and tell it what to do."""
        self._write(self._source + agent.encoded(**request))

    def note_stage(self, stage: str) -> None:
        """What a failure from here on is said to have interrupted."""
        self._stage = stage

    def send_file(self, path: Path, size: int) -> None:
        with path.open("rb") as stream:
            for block in agent.blocks(stream, size):
                self._write(block)

    def _write(self, data: bytes) -> None:
        # If the far end has stopped, its last message says why.
        with giving_up(f"writing to {self._destination}", BrokenPipeError):
            self._writer.write(data)
            self._writer.flush()
            self._child.note_progress()

    def messages(self) -> Iterator[dict[str, Any]]:
        """Each message from the agent. It ends only by raising."""
        while line := self._reader.readline(_LONGEST_MESSAGE):
            self._child.note_progress()
            _, mark, text = line.partition(agent.MARK)
            if not (mark and line.endswith(b"\n")):
                continue
            try:
                yield dict(json.loads(text))
            except (ValueError, TypeError):
                raise DeviceTrouble("the device sent something that is no message") from None
        raise self._failure()

    def receive_file(self, path: Path, size: int) -> None:
        try:
            with path.open("wb") as stream:
                for block in agent.blocks(self._reader, size):
                    stream.write(block)
                    self._child.note_progress()
        except EOFError:
            raise self._failure() from None

    def _failure(self) -> DeviceTrouble:
        """Why the connection ended early."""
        try:
            self._child.wait()
        except ChildFailure as failure:
            if failure.ending is not Ending.DIED:
                return DeviceTrouble(f"the device stopped answering {self._stage}")
        said = " ".join(self._child.output.split("\n")[-4:]).replace("\r", "").strip()[-500:]
        advice = [text for sign, text in _ADVICE.items() if sign in said]
        fix = "".join(advice[:1]).format(shlex.quote(self._destination))
        return DeviceTrouble(
            f"ssh ended {self._stage}: {said or 'it gave no reason.'} {fix}".strip()
        )

    def close(self) -> None:
        self._child.close()
