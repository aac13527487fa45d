"""Counts the distinct inputs that a file has been judged on."""

import hashlib
from collections.abc import Iterator

from qualify.cache.digest import digest
from qualify.calls import STEPS
from qualify.cases.batches import Batch
from qualify.cases.case import Case, case_id
from qualify.conversion.calibration import calibration_cases
from qualify.reference.facts import Facts
from qualify.reference.reference import Reference
from qualify.run import computed_once


class InputCounter:
    """An input is one row of a batch or, in a loop, one step of a row."""

    def __init__(self, reference: Reference) -> None:
        self._reference = reference
        self.count = 0

    def add(self, case: Case, batch: Batch) -> int:
        """Count the case's inputs that are new, and return how many those are."""
        facts = self._reference.facts
        if case.shape and case.content not in facts.varied_contents:
            return 0  # Silence is one input, at however many lengths.
        new = set(_identities(batch, facts)) - self._seen
        self._seen.update(new)
        self.count += len(new)
        return len(new)

    @computed_once
    def _seen(self) -> set[str]:
        """It starts with the inputs that the file was made from, which prove nothing."""
        reference = self._reference
        cases = [reference.space.traced]
        if reference.entry.converts:
            cases += calibration_cases(reference)

        def compute() -> list[str]:
            batches = map(reference.runs.batch, cases)
            return [name for batch in batches for name in _identities(batch, reference.facts)]

        return set(reference.memo.value(["seen", *map(case_id, cases)], list[str], compute))


def _identities(batch: Batch, facts: Facts) -> Iterator[str]:
    """A hash of each input, without its padding. That of a step covers the steps before it."""
    stepped = [
        name for name in batch.inputs if STEPS in facts.inputs[name].axes and facts.space.is_loop
    ]
    for at in range(len(batch.rows)):
        row = {name: batch.row_of(name, facts.inputs[name].axes, at) for name in batch.inputs}
        whole = digest({name: values for name, values in row.items() if name not in stepped})
        if not stepped:
            yield whole
        history = hashlib.sha256(whole.encode())
        for frames in zip(*(row[name] for name in stepped)):
            for frame in frames:
                history.update(frame.tobytes())
            yield history.hexdigest()[:16]
