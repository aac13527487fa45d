"""Checks the names, types and shapes that the file declares for its inputs and outputs."""

from qualify import Candidate, Case, Export, Plan, assert_none


def test_names_and_dtypes(qualify_file: Candidate) -> None:
    """The file takes the task's inputs and gives its outputs, in usable types."""
    qualify_file.assert_names()
    problems = qualify_file.problems(lambda part: part.signature.dtype_problems())
    if problems:
        problems = [*problems, *qualify_file.lines_that_fit()]
    assert_none("The file's dtypes are not the task's", problems)


def test_ranged_axes_are_dynamic(qualify_file: Candidate) -> None:
    """No axis with a range is fixed in the file, or tied to another."""
    problems = qualify_file.problems(lambda part: part.signature.frozen_axes())
    problems += qualify_file.problems(lambda part: part.signature.tied_axes())
    if problems:
        problems = [*problems, *qualify_file.lines_that_fit()]
    title = "The file cannot serve `axes`. Export it with these axes dynamic, or narrow the range"
    assert_none(title, problems)


def test_inputs_reach_an_output(qualify_file: Candidate) -> None:
    """An input that matters to PyTorch is not left dangling."""
    ignored = qualify_file.problems(lambda part: part.signature.ignored_inputs())
    assert_none("The file ignores an input", ignored)


def test_declared_shapes(export: Export, qualify_plan: Plan, qualify_file: Candidate) -> None:
    """Runs return the shapes that the file declares, which onnx.checker does not test."""
    cases = qualify_plan.cases("small")
    # A one-row output makes no sense of a batch, so a file that offers one is held to it.
    if qualify_file.offers_more_rows_than_the_task:
        export.compare(Case({**cases[0].shape, "batch": 2})).assert_parity()
    for case in cases:
        export.compare(case).assert_declared_shapes()


def test_known_answer(export: Export) -> None:
    """The file gives the answer that the bundle hands on, beside a description of its tensors."""
    export.record_interface()
