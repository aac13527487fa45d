from qualify import Export
from qualify.errors import require_none
from qualify.trial.inspections import false_declarations, ignored_inputs, small_cases
from qualify.trial.trial import Trial


def test_names_and_dtypes(_trial: Trial) -> None:
    """The file takes the task's inputs and gives its outputs, in usable types."""
    _trial.subject.require_names()
    require_none("The file's dtypes are not the task's", _trial.subject.signature.dtype_problems())


def test_ranged_axes_are_dynamic(_trial: Trial) -> None:
    """No axis with a range is fixed in the file, or tied to another."""
    signature = _trial.subject.signature
    require_none(
        "The file cannot serve `axes`. Export it with these axes dynamic, or narrow the range",
        [*signature.frozen_axes(_trial.reference.facts.axes), *signature.tied_axes()],
    )


def test_inputs_reach_an_output(_trial: Trial) -> None:
    """An input that matters to PyTorch is not left dangling."""
    require_none("The file ignores an input", ignored_inputs(_trial))


def test_declared_shapes(export: Export, _trial: Trial) -> None:
    """Runs return the shapes that the file declares, which onnx.checker does not test."""
    cases, space = small_cases(_trial), _trial.reference.space
    # A one-row output makes no sense of a batch, so a file that offers one is held to it.
    if space.traits.single_row and _trial.subject.signature.declares_dynamic_batch():
        two_rows = space.full(dict(cases[0].shape) | {"batch": 2})
        export.compare(two_rows).assert_parity()
    require_none("The file declares a false shape", false_declarations(_trial, cases))
