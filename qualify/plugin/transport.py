"""Carries evidence from a worker to the controller, on a channel of its own.

Everything travels as JSON text and bytes: any other type could kill the worker, silently.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

# (model, kind, JSON text, bytes)
Link = Callable[[str, str, str, bytes], None]

_CHUNK_BYTES = 8 << 20


def open_channel(node: Any, receive: Link) -> None:
    spec = node.gateway.spec
    channel = node.gateway.newchannel()
    channel.setcallback(lambda message: receive(*message))
    node.workerinput["qualify"] = {"channel": channel, "remote": not spec.popen or bool(spec.chdir)}


def is_remote(config: pytest.Config) -> bool:
    return bool(getattr(config, "workerinput", {}).get("qualify", {}).get("remote"))


def worker_link(config: pytest.Config) -> Link:
    channel = config.workerinput["qualify"]["channel"]  # type: ignore[attr-defined]

    def send(model: str, kind: str, text: str, blob: bytes) -> None:
        if kind == "files" and is_remote(config):
            data = json.loads(text)
            for name, source in data.pop("sources").items():
                with Path(source).open("rb") as stream:
                    while True:
                        place = json.dumps({"name": name, "offset": stream.tell()})
                        channel.send((model, "chunk", place, chunk := stream.read(_CHUNK_BYTES)))
                        if len(chunk) < _CHUNK_BYTES:
                            break
            text = json.dumps(data)
        channel.send((model, kind, text, blob))

    return send
