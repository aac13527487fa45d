"""The double's serialised engine: a checksum, a line of settings, then the model's files."""

import hashlib
import json
import os
import uuid

VERSIONS = {"8.5": "8.5.2.2", "8.6": "8.6.2.3", "10.3": "10.3.0", "11": "11.0.0.114"}
_MAGIC = b"ftrt"


def write(model, version, **settings):
    """No two are alike, as timing noise makes real builds differ."""
    graph = model.read_bytes()
    # External weights are the files beside the model that it names.
    weights = [path for path in sorted(model.parent.iterdir()) if _location(path) in graph]
    files = {model.name: graph, **{path.name: path.read_bytes() for path in weights}}
    sizes = {name: len(content) for name, content in files.items()}
    header = dict(settings, version=VERSIONS[version], noise=uuid.uuid4().hex, files=sizes)
    header["tf32_override"] = os.environ.get("NVIDIA_TF32_OVERRIDE")
    body = b"".join([json.dumps(header).encode(), b"\n", *files.values()])
    return _MAGIC + hashlib.sha256(body).digest() + body


def read(engine):
    """The settings, and the files by name with the model first."""
    engine = bytes(engine)
    if engine[:36] != _MAGIC + hashlib.sha256(engine[36:]).digest():
        raise ValueError("Serialization assertion failed. Magic tag does not match")
    line, rest = engine[36:].split(b"\n", 1)
    settings, files = json.loads(line), {}
    for name, size in settings.pop("files").items():
        files[name], rest = rest[:size], rest[size:]
    return settings, files


def _location(path):
    name = path.name.encode()
    return b"location\x12%c%s" % (len(name), name)
