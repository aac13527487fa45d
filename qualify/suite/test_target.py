import pytest

from qualify.trial.inspections import require_target
from qualify.trial.trial import Trial

CHECKS = (
    "ir_version",
    "opset",
    "operators",
    "dtypes",
    "data_dependent_shapes",
    "top_k",
    "tensor_volume",
)


@pytest.mark.qualify_needs("target")
@pytest.mark.parametrize("check", CHECKS)
def test_target(_trial: Trial, check: str) -> None:
    """The target's onnxruntime and TensorRT can load the file, going by their tables."""
    require_target(_trial, check)


@pytest.mark.qualify_needs("target", "memory_gb")
def test_target_memory(_trial: Trial) -> None:
    """Weights and activations at the largest declared shape fit the module's memory."""
    require_target(_trial, "memory")
