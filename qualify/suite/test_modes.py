"""Checks that the graph is for inference, is right unoptimised, and has its precision."""

from qualify import Candidate, Entry, Export, Plan, assert_none, assert_that, not_applicable


def test_no_training_nodes(qualify_file: Candidate) -> None:
    """The graph was exported for inference."""
    title = "The graph is in training mode. Export it after model.eval()"
    assert_none(title, qualify_file.problems(lambda part: part.graph.training_nodes))


def test_runs_repeat(export: Export, qualify_plan: Plan) -> None:
    """The same input gives the same output."""
    for case in qualify_plan.cases("small"):
        export.compare(case).assert_repeats()


def test_without_graph_optimisation(export: Export, qualify_plan: Plan) -> None:
    """The graph is right as written, since TensorRT will not optimise it as onnxruntime does."""
    cases = qualify_plan.cases("small")
    for case in cases:  # First, so that an ordinary fault is not blamed on the optimiser.
        export.compare(case).assert_parity()
    export.assert_parity_unoptimised(cases)


def test_precision(export: Export, qualify_file: Candidate, qualify_entry: Entry) -> None:
    """The graph has the precision that the entry names, in most of its multiply-adds."""
    wanted = qualify_entry.precision
    actual = qualify_file.precision
    key = qualify_entry.where("precision")
    assert_that(wanted in (None, actual), f"The file is {actual}, but {key} is {wanted}")
    qualify_file.record_gains()  # It counts the multiply-adds, and fails if most are in FP32.
    # It notes how near the values come to FP16's largest, and returns False without FP16.
    has_fp16 = export.measure_headroom()
    if not (has_fp16 or wanted):
        not_applicable("the entry names no precision, and the file has no FP16")
