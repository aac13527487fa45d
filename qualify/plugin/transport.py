"""Carries messages from a worker to the controller, on a channel of its own.

Everything travels as JSON text and bytes: any other type could kill the worker, silently.
"""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, get_args

import pytest
from pydantic import TypeAdapter

from qualify.evidence import FileUnderTest, Record
from qualify.report.ledger import Chunk
from qualify.run import FailureFile, Progress

_CHUNK_BYTES = 8 << 20


@dataclass(frozen=True)
class Collected:
    """Each model's tests, and the reasons why some may be missing."""

    tests: dict[str, str]  # Test id -> model.
    gaps: dict[str, list[str]]  # By model.


Message = Record | Progress | FailureFile | Chunk | Collected
Link = Callable[[str, Message, bytes], None]  # The first is the model's name.


@cache
def _decoder(kind: str) -> TypeAdapter[Message]:
    return TypeAdapter(next(known for known in get_args(Message) if known.__name__ == kind))


def open_channel(node: Any, receive: Link) -> None:
    """In the controller: give a worker a channel whose messages go to `receive`."""

    def decode(sent: tuple[str, str, str, bytes]) -> None:
        model, kind, text, blob = sent
        receive(model, _decoder(kind).validate_python(json.loads(text)), blob)

    spec = node.gateway.spec
    channel = node.gateway.newchannel()
    channel.setcallback(decode)
    node.workerinput["qualify"] = {"channel": channel, "remote": not spec.popen or bool(spec.chdir)}


def is_remote(config: pytest.Config) -> bool:
    """Whether this process is a worker that may not share the controller's disk."""
    return bool(getattr(config, "workerinput", {}).get("qualify", {}).get("remote"))


def worker_link(config: pytest.Config) -> Link:
    """In a worker: the function that sends a message. A remote one sends the model's files too."""
    channel = config.workerinput["qualify"]["channel"]  # type: ignore[attr-defined]

    def send(model: str, message: Message, blob: bytes) -> None:
        if isinstance(message, FileUnderTest) and is_remote(config):
            for name, source in message.sources.items():
                with Path(source).open("rb") as stream:
                    for offset in range(0, Path(source).stat().st_size or 1, _CHUNK_BYTES):
                        send(model, Chunk(name, offset), stream.read(_CHUNK_BYTES))
            message = replace(message, sources={})
        channel.send((model, type(message).__name__, json.dumps(asdict(message)), blob))

    return send
