"""Checks that the file is valid ONNX, and that the files beside it are the checkpoint's."""

from qualify import Candidate, assert_none, assert_that, not_applicable


def test_external_data_is_whole(qualify_file: Candidate) -> None:
    """Every data file is inside the model's folder and long enough."""
    if not any(part.graph.data_ends for part in qualify_file.parts.values()):
        not_applicable("the file has no external data")
    qualify_file.assert_data_whole()


def test_onnx_checker(qualify_file: Candidate) -> None:
    """The file passes onnx.checker's full check."""
    assert_none("onnx.checker rejects the file", qualify_file.checker_problems())


def test_opset(qualify_file: Candidate) -> None:
    """The file has the opset that was asked for. An exporter may quietly keep its own."""
    wanted = qualify_file.wanted_opset
    if wanted is None:
        not_applicable("the entry asks for no opset")
    for part in qualify_file.parts.values():
        actual = part.graph.opset
        advice = f'Write opset = {actual}, or export with exporter = "torchscript".'
        assert_that(actual == wanted, f"The file has opset {actual}, not {wanted}", advice)


def test_session_loads(qualify_file: Candidate) -> None:
    """onnxruntime loads the file."""
    qualify_file.assert_loads()


def test_saved_processor(qualify_file: Candidate) -> None:
    """The tokenizer or processor beside the file encodes as the checkpoint's does."""
    if not qualify_file.has_processor:
        not_applicable("no tokenizer or processor ships with the file")
    folder = qualify_file.artifact.processor
    title = f"The tokenizer or processor in {folder} is not the checkpoint's. Save it again"
    assert_none(title, qualify_file.processor_differences())


def test_saved_labels(qualify_file: Candidate) -> None:
    """A config.json beside the file names each class as the checkpoint does."""
    if not qualify_file.has_labels:
        not_applicable("the task or the saved config.json names no classes")
    title = "The saved labels are permuted. Copy the checkpoint's config.json"
    assert_none(title, qualify_file.permuted_labels())
