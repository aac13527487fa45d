"""Triton's config.pbtxt for one engine."""

import json
from collections.abc import Iterator
from typing import Any

from qualify.errors import ConfigError
from qualify.portable.replay.report import Engine, EngineTensor

_TYPES = {"float32": "FP32", "float16": "FP16", "bfloat16": "BF16", "float64": "FP64"}
LABELS = "labels.txt"


def config(name: str, engine: Engine, part: Any, labels: list[str]) -> str:
    """`part` is the engine's entry in interface.json, which knows what each axis means."""
    tensors, profiles = (
        (engine["tensors"], engine["profiles"]) if "tensors" in engine else _as_declared(part)
    )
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
    """A device result of format 2 may not have recorded the engine's own tensors."""
    tensors = [
        EngineTensor(
            name=own["name"],
            side=side,
            dtype=own["engine_dtype"],
            shape=[dim if isinstance(dim, int) else -1 for dim in own["shape"]],
            is_shape_tensor=False,
        )
        for side in ("input", "output")
        for own in part[f"{side}s"]
    ]
    return tensors, [{own["name"]: own["profile"] for own in part["inputs"]}]


def _most_rows(tensors: list[EngineTensor], profiles: list[Any], part: Any) -> int:
    """Triton batches only along a first axis that every tensor has, from one row up. Else 0."""
    declared = {own["name"]: own["shape"][:1] for own in (*part["inputs"], *part["outputs"])}
    for tensor in tensors:
        if tensor["shape"][:1] != [-1] or declared.get(tensor["name"]) != ["batch"]:
            return 0
    least = min(max(own["min"][0] for own in profile.values()) for profile in profiles)
    most = max(min(own["max"][0] for own in profile.values()) for profile in profiles)
    return int(most) if least == 1 else 0


def _tensor(tensor: EngineTensor, is_batched: bool, labels: list[str]) -> Iterator[str]:
    if not tensor["shape"]:
        fix = "Give it a batch axis, and run the suite and the replay again."
        raise ConfigError(f"{tensor['name']} is a scalar, which Triton refuses. {fix}")
    dtype, dims = tensor["dtype"], tensor["shape"][is_batched:]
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
