from qualify.errors import Failure, require_none
from qualify.export.artifact import export_settings
from qualify.trial.inspections import checker_problems
from qualify.trial.processor import label_differences, processor_differences
from qualify.trial.trial import Trial


def test_external_data_is_whole(_trial: Trial) -> None:
    """Every data file is inside the model's folder and long enough."""
    _trial.subject.require_data()


def test_onnx_checker(_trial: Trial) -> None:
    """The file passes onnx.checker's full check."""
    require_none("onnx.checker rejects the file", checker_problems(_trial))


def test_opset(_trial: Trial) -> None:
    """The file has the opset that was asked for. An exporter may quietly keep its own."""
    spec, actual = _trial.spec, _trial.graph.opset
    wanted = spec.opset if spec.onnx else export_settings(spec)["opset"]
    if wanted not in (None, actual):
        advice = f'Write opset = {actual}, or export with exporter = "torchscript".'
        raise Failure(f"The file has opset {actual}, not {wanted}", [advice])


def test_session_loads(_trial: Trial) -> None:
    """onnxruntime loads the file."""
    assert _trial.subject.runner.session.get_outputs()


def test_saved_processor(_trial: Trial) -> None:
    """The tokenizer or processor beside the file encodes as the checkpoint's does."""
    require_none(
        f"The tokenizer or processor in {_trial.artifact.processor} is not the checkpoint's. "
        "Save it again",
        processor_differences(_trial.reference, _trial.artifact),
    )


def test_saved_labels(_trial: Trial) -> None:
    """A config.json beside the file names each class as the checkpoint does."""
    problems = label_differences(_trial.reference.facts.labels, _trial.artifact)
    require_none("The saved labels are permuted. Copy the checkpoint's config.json", problems)
