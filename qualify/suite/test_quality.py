"""Checks the file's answers against the samples' labels, and against an earlier release."""

from qualify import Entry, Export, not_applicable


def test_min_accuracy(export: Export, qualify_entry: Entry) -> None:
    """The file is right often enough. A faithful export of a bad model passes all else."""
    if qualify_entry.min_accuracy is None:
        not_applicable("the entry sets no `min_accuracy`")
    export.compare_samples().assert_accuracy(qualify_entry.min_accuracy)


def test_metrics(export: Export, qualify_entry: Entry) -> None:
    """The file meets the entry's bounds on metrics besides accuracy, such as `max_wer`."""
    gates = {key: bound for key, bound in qualify_entry.gates.items() if key != "min_accuracy"}
    if not gates:
        not_applicable("the entry sets no gate such as `max_wer`")
    for key, bound in gates.items():
        export.compare_samples().assert_metric(key, bound)


def test_baseline(export: Export, qualify_entry: Entry) -> None:
    """On the same samples, the file does no worse than an earlier release."""
    if not qualify_entry.baseline:
        not_applicable("the entry names no `baseline`")
    bundle = qualify_entry.path(qualify_entry.baseline)
    export.compare_samples().assert_no_worse_than(bundle, qualify_entry.max_accuracy_drop)
