"""Checks the PyTorch model itself, since a faithful export would copy its faults."""

from qualify import Entry, Reference, assert_none, assert_that


def test_no_weight_is_missing(qualify_reference: Reference, qualify_entry: Entry) -> None:
    """The checkpoint has every weight. Parity cannot see a fresh head that both sides share."""
    assert_none(
        "The checkpoint lacks weights that inference uses. Give the trained checkpoint, or name "
        f"them in {qualify_entry.where('untrained')}",
        qualify_reference.missing_weights(),
    )


def test_no_weight_is_left_out(qualify_reference: Reference, qualify_entry: Entry) -> None:
    """The model loads every trained layer. Parity cannot see one that both sides lack."""
    assert_none(
        "The model leaves out trained weights of its own layers. Mend its config, or name them "
        f"in {qualify_entry.where('unused')}",
        qualify_reference.unused_weights(),
    )


def test_reference_is_deterministic(qualify_reference: Reference) -> None:
    """PyTorch gives the same outputs twice."""
    error = qualify_reference.repeat_error
    advice = "Something in the model stays random after eval(), such as F.dropout(x, p)."
    assert_that(error == 0, f"Two PyTorch runs on one batch differ by {error:.3g}", advice)


def test_state_is_declared(qualify_reference: Reference) -> None:
    """The model remembers nothing from call to call, apart from what the task has `carried`."""
    qualify_reference.assert_state_is_declared()
