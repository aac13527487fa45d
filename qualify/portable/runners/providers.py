"""Chooses onnxruntime's execution providers, and reads which of them really ran the nodes.

The TensorRT and CUDA providers have not been run on hardware.
"""

from __future__ import annotations

import json
from collections import Counter
from pathlib import Path
from typing import Any

from .build import Build, release
from .onnxruntime import CPU

PROVIDERS = {"tensorrt": "TensorrtExecutionProvider", "cuda": "CUDAExecutionProvider", "cpu": CPU}
_FIRST_WITH_USE_TF32 = (1, 18)  # The release of onnxruntime that added this CUDA option.


def provider_list(
    provider: str, build: Build, engines: Path, onnxruntime: str, tensorrt: str
) -> list[Any]:
    """Return the `providers` argument of a session: `provider`, and then those it falls back on.

    `engines` is the folder of TensorRT's engine cache. `onnxruntime` and `tensorrt` are versions,
    which matter because one unknown option would make onnxruntime drop them all.
    """
    if provider == "cpu":
        return [CPU]
    cuda_options = {}
    if release(onnxruntime) >= _FIRST_WITH_USE_TF32:
        cuda_options["use_tf32"] = int(build.tf32)
    cuda = (PROVIDERS["cuda"], cuda_options)
    if provider == "cuda":
        return [cuda, CPU]
    return [(PROVIDERS["tensorrt"], build.provider_options(tensorrt, engines)), cuda, CPU]


def node_shares(profile: Path) -> dict[str, dict[str, float]]:
    """Return each provider's share of the nodes that ran, and of their time.

    `profile` is the file that onnxruntime's profiler wrote. In it, a TensorRT engine is one node.
    """
    nodes: Counter[str] = Counter()
    time: Counter[str] = Counter()
    for event in json.loads(profile.read_bytes()):
        if event.get("cat") == "Node" and event["name"].endswith("_kernel_time"):
            provider = event["args"]["provider"]
            nodes[provider] += 1
            time[provider] += event["dur"]
    total_nodes = sum(nodes.values())
    total_time = sum(time.values()) or 1
    return {
        provider: {"nodes": count / total_nodes, "time": time[provider] / total_time}
        for provider, count in nodes.items()
    }
