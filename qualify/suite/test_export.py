"""Checks that there is an ONNX file to judge."""

from qualify import Export


def test_export(export: Export) -> None:
    """The checkpoint exports, or the supplied file is an ONNX model."""
    assert export.path.is_file()
