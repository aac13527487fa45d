"""Counts the distinct inputs that a file has been judged on.

An input is one row of a batch or, in a loop, one step of a row. A verdict needs enough of them for
a rare fault to have shown.
"""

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

_STEP_HASH_LETTERS = 16  # A loop has many steps, so their hashes are kept short.


class InputCounter:
    """Remembers the inputs of the cases that it is given. `count` is how many were new."""

    def __init__(self, reference: Reference) -> None:
        self._reference = reference
        self.count = 0

    def add(self, case: Case, batch: Batch) -> int:
        """Count the case's inputs that are new, and return how many those are."""
        facts = self._reference.facts
        if case.shape and case.content not in facts.varied_contents:
            return 0  # Content that no seed changes, such as silence, is not new at a new length.
        new = set(_input_hashes(batch, facts)) - self._seen
        self._seen.update(new)
        self.count += len(new)
        return len(new)

    @computed_once
    def _seen(self) -> set[str]:
        """The hashes so far. Those that the file was traced or calibrated on are never new."""
        reference = self._reference
        cases = [reference.space.traced]
        if reference.entry.converts:
            cases += calibration_cases(reference)

        def compute() -> list[str]:
            hashes: list[str] = []
            for case in cases:
                hashes += _input_hashes(reference.runs.batch(case), reference.facts)
            return hashes

        return set(reference.memo.value(["seen", *map(case_id, cases)], list[str], compute))


def _input_hashes(batch: Batch, facts: Facts) -> Iterator[str]:
    """Yield a hash of each input, without its padding. A step's hash covers the steps before it."""
    stepped = []
    if facts.space.is_loop:
        stepped = [name for name in batch.inputs if STEPS in facts.inputs[name].axes]
    for index in range(len(batch.rows)):
        row = {name: batch.row_of(name, facts.inputs[name].axes, index) for name in batch.inputs}
        row_hash = digest({name: values for name, values in row.items() if name not in stepped})
        if not stepped:
            yield row_hash
            continue
        history = hashlib.sha256(row_hash.encode())
        for frames in zip(*(row[name] for name in stepped)):
            for frame in frames:
                history.update(frame.tobytes())
            yield history.hexdigest()[:_STEP_HASH_LETTERS]
