"""Checks that TensorRT can build an engine of the file."""

from qualify import HostBuild, not_applicable


def test_engine_builds(qualify_build: HostBuild) -> None:
    """NVIDIA's own parser and builder make an engine of the file. Nothing runs that engine."""
    if qualify_build.why_not:
        not_applicable(qualify_build.why_not)
    qualify_build.assert_builds()
