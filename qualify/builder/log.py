"""Reads the builder's log, which is no stable interface."""

import re
from collections import Counter

from qualify.evidence import CompiledPlan

_KERNEL = re.compile(r"^Name: (.*?), LayerType: (\w+), Inputs: (.*)$", re.MULTILINE)
_MEMORY = re.compile(r"^Total (Weights|Activation|\w+ Persistent) Memory: (\d+)", re.MULTILINE)
_IDLE = ("wait", "signal", "shape_call")  # Types of layer that compute nothing on the GPU.
_MATMULS_AND_CONVOLUTIONS = ("gemm", "correlation", "runtime_fusion")
_PRECISIONS = {"Float": "fp32", "Half": "fp16", "BFloat16": "bf16"}
# With no driver, any error is followed by one about CUDA.
_NOISE = (
    r".*(cudaError 35|CUDA driver version is insufficient).*",
    r"Invalid Node - .*",
    r"(\[[^]]*::\d+\] |I\w+::\w+: )?Error Code \d+: [\w ]+ \(",
    r" In \S+ at /\S+:\d+\)?",
    r"Assertion failed: .*?: (?=[A-Z])",
    r'^.* && (?=")|"',
)


def plain(message: str) -> str:
    """An error without its codes, assertions and places in NVIDIA's source."""
    for pattern in _NOISE:
        message = re.sub(pattern, "", message, flags=re.MULTILINE)
    return " ".join(message.split())[:400]


def compiled_plan(log: str) -> CompiledPlan | None:
    """Count the engine's kernels in the builder's log. None if the log lists none."""
    kernels = fused_attentions = 0
    by_precision: Counter[str] = Counter()
    for name, layer_type, inputs in _KERNEL.findall(log):
        if layer_type in _IDLE:
            continue
        kernels += 1
        dtype = re.search(r"Datatype: (\w+)", inputs)
        if "mha" in name.lower():
            fused_attentions += 1
        elif layer_type in _MATMULS_AND_CONVOLUTIONS and dtype:
            by_precision[_PRECISIONS.get(dtype[1], dtype[1].lower())] += 1
    if not kernels:
        return None
    return CompiledPlan(kernels, dict(by_precision.most_common()), fused_attentions)


def planned_memory(log: str) -> tuple[int, int]:
    """The bytes of weights, and of activations and other state, that the log gives."""
    totals = {kind: int(count) for kind, count in _MEMORY.findall(log)}
    return totals.pop("Weights", 0), sum(totals.values())
