"""Triton's config.pbtxt for one engine."""

import json
from collections.abc import Iterator
from typing import Any

from qualify.errors import ConfigError
from qualify.portable.replay.report import Engine, EngineTensor

_TYPES = {"float32": "FP32", "float16": "FP16", "bfloat16": "BF16", "float64": "FP64"}
LABELS = "labels.txt"


def config(name: str, engine: Engine, part: Any, labels: list[str]) -> str:
    """The text of the config for the Triton model `name`.

    `part` is the engine's entry in interface.json, which knows what each axis means.
    """
    if "tensors" in engine:
        tensors, profiles = engine["tensors"], engine["profiles"]
    else:
        tensors, profiles = _as_declared(part)
    most_rows = _most_rows(tensors, profiles, part)
    lines = [f"name: {_quoted(name)}", 'platform: "tensorrt_plan"', f"max_batch_size: {most_rows}"]
    scores = part["outputs"][0]["name"]
    for tensor in tensors:
        lines += _tensor(tensor, bool(most_rows), labels if tensor["name"] == scores else [])
    if len(profiles) > 1:  # Or else it would use the first alone.
        numbers = json.dumps(list(map(str, range(len(profiles)))))
        lines.append(f"instance_group {{ kind: KIND_GPU profile: {numbers} }}")
    return "\n".join(lines) + "\n"


def _as_declared(part: Any) -> tuple[list[EngineTensor], list[Any]]:
    """The ONNX file's tensors and profile, for an older replay that recorded none of its own."""
    tensors = [
        EngineTensor(
            name=listed["name"],
            side=side,
            dtype=listed["engine_dtype"],
            shape=[dim if isinstance(dim, int) else -1 for dim in listed["shape"]],
            is_shape_tensor=False,
        )
        for side in ("input", "output")
        for listed in part[f"{side}s"]
    ]
    return tensors, [{listed["name"]: listed["profile"] for listed in part["inputs"]}]


def _most_rows(tensors: list[EngineTensor], profiles: list[Any], part: Any) -> int:
    """`max_batch_size`. It is 0 unless every tensor has a batch axis that starts at one row."""
    declared = {
        listed["name"]: listed["shape"][:1] for listed in (*part["inputs"], *part["outputs"])
    }
    for tensor in tensors:
        if tensor["shape"][:1] != [-1] or declared.get(tensor["name"]) != ["batch"]:
            return 0
    least = min(max(bounds["min"][0] for bounds in profile.values()) for profile in profiles)
    most = max(min(bounds["max"][0] for bounds in profile.values()) for profile in profiles)
    return int(most) if least == 1 else 0


def _tensor(tensor: EngineTensor, is_batched: bool, labels: list[str]) -> Iterator[str]:
    """The lines of one input or output. Triton leaves the batch axis out of `dims`."""
    if not tensor["shape"]:
        fix = "Give it a batch axis, and run the suite and the replay again."
        raise ConfigError(f"{tensor['name']} is a scalar, which Triton refuses. {fix}")
    dtype = tensor["dtype"]
    dims = tensor["shape"][1:] if is_batched else tensor["shape"]
    yield f"{tensor['side']} {{"
    yield f"  name: {_quoted(tensor['name'])}"
    yield f"  data_type: TYPE_{_TYPES.get(dtype, dtype.upper())}"
    yield f"  dims: {dims or [1]}"
    if not dims:
        yield "  reshape: { shape: [] }"
    if tensor["is_shape_tensor"]:
        yield "  is_shape_tensor: true"
    # The server ranks the flattened tensor, and refuses FP16.
    if labels and dtype == "float32" and [dim for dim in dims if dim != 1] == [len(labels)]:
        yield f"  label_filename: {_quoted(LABELS)}"
    yield "}"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
