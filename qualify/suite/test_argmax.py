"""Checks that the file makes PyTorch's decisions: the same classes, tokens or texts."""

from qualify import Candidate, Export, Plan, not_applicable


def test_argmax_on_samples(export: Export) -> None:
    """On real inputs the file decides as PyTorch does. A flip within the tolerance is a tie."""
    samples = export.compare_samples()
    samples.assert_agreement()
    if not samples.decisions:
        not_applicable("the samples gave no decisions, so only values were compared")


def test_argmax_on_ragged_batches(
    export: Export, qualify_plan: Plan, qualify_file: Candidate
) -> None:
    """Padding changes no row's decision."""
    if qualify_file.policy.quantised:
        not_applicable("rounding may change a few decisions, so they are counted on the samples")
    for case in qualify_plan.cases("ragged"):
        export.compare(case).assert_agreement()


def test_generated_text(export: Export) -> None:
    """Fed its own tokens, a decoder writes the greedy text of `generate()`, apart from ties."""
    if not export.assert_same_texts():
        not_applicable("the model does not write tokens step by step")
