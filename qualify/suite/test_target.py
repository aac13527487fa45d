"""Checks that the file fits the JetPack release and the Jetson modules that the entry names."""

import pytest

from qualify import Candidate, Entry, HostBuild, assert_none, not_applicable

CHECKS = (
    "ir_version",
    "opset",
    "operators",
    "dtypes",
    "quantisation",
    "data_dependent_shapes",
    "top_k",
    "tensor_volume",
)


@pytest.mark.parametrize("check", CHECKS)
def test_target(qualify_file: Candidate, qualify_entry: Entry, check: str) -> None:
    """The target's onnxruntime and TensorRT can load the file, going by their tables."""
    if not qualify_entry.target:
        not_applicable("the entry has no `target`")
    title = f"The file does not fit {qualify_entry.target}: {check.replace('_', ' ')}"
    assert_none(title, qualify_file.target_problems(check))


def test_target_memory(
    qualify_file: Candidate, qualify_entry: Entry, qualify_build: HostBuild
) -> None:
    """Weights and activations at the largest declared shape fit each module's memory."""
    if not (qualify_entry.target and (qualify_entry.modules or qualify_entry.memory_gb)):
        not_applicable("it needs `target`, and `modules` or `memory_gb`")
    title = f"The file does not fit {qualify_entry.target}: memory"
    assert_none(title, qualify_file.target_problems("memory", qualify_build.result_if_any))
