"""Reads the builder's log, which is no stable interface."""

import re
from collections import Counter

from qualify.evidence import CompiledPlan

_KERNEL = re.compile(r"^Name: (.*?), LayerType: (\w+), Inputs: (.*)$", re.MULTILINE)
_MEMORY = re.compile(r"^Total (Weights|Activation|\w+ Persistent) Memory: (\d+)", re.MULTILINE)
_IDLE = ("wait", "signal", "shape_call")
_PRODUCTS = ("gemm", "correlation", "runtime_fusion")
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
    kernels = [found for found in _KERNEL.findall(log) if found[1] not in _IDLE]
    fused = [kernel for kernel in kernels if "mha" in kernel[0].lower()]
    products = Counter(
        _PRECISIONS.get(kind[1], kind[1].lower())
        for kernel in kernels
        if kernel[1] in _PRODUCTS and kernel not in fused
        if (kind := re.search(r"Datatype: (\w+)", kernel[2]))
    )
    return CompiledPlan(len(kernels), dict(products.most_common()), len(fused)) if kernels else None


def planned_memory(log: str) -> tuple[int, int]:
    """The bytes of weights, and of activations and other state, that the log gives."""
    totals = {kind: int(count) for kind, count in _MEMORY.findall(log)}
    return totals.pop("Weights", 0), sum(totals.values())
