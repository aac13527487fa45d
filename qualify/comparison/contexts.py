"""What it takes to put a sample's outputs in the terms of its label."""

from typing import Any

import numpy as np

from qualify.comparison.comparator import Comparator
from qualify.config.annotations import Size, Truth
from qualify.config.picture_labels import size_of_picture
from qualify.config.samples import Sample
from qualify.errors import Unjudged
from qualify.reference.answer_kinds import AnswerKind
from qualify.reference.placement import Window


def context_of(comparator: Comparator, kind: type[AnswerKind], sample: Sample) -> Any:
    """It is None for a sample that has no label of this kind."""
    reference, truth = comparator.reference, sample.truth
    if not truth or truth.kind != kind.name:
        return None
    if kind.is_on_picture:
        return _of_picture(comparator, sample, truth)
    found = reference.model.task.token_places(sample.value, truth.words)
    return found and found | {"may_abstain": truth.may_abstain or reference.samples.may_abstain}


def _of_picture(comparator: Comparator, sample: Sample, truth: Truth) -> dict[str, Any]:
    """`placement` has the scales and shifts that take the model's coordinates to the label's."""
    placement = comparator.reference.placement
    upright, seen = size_of_picture(sample.value), placement.seen_size(sample.value)
    _require_same_way_up(
        comparator, sample, upright if truth.kind == "mask" else truth.drawn_on, seen
    )
    found: dict[str, Any] = {"size": upright} if truth.kind == "mask" else {}
    numbers = comparator.reference.model.task.box_placement(sample.value)
    if numbers is None:
        window = placement.window(seen)
        found["is_assumed"] = window is None
        numbers = [*(window or Window(seen[1], seen[0], 0, 0))]
        if truth.kind == "objects":
            found["input_size"] = placement.input_size(sample.value)
    # Shares were made into pixels of the upright picture, whichever way it was labelled.
    stretch = np.divide(upright, seen)[::-1] if truth.in_shares else np.ones(2)
    return found | {"placement": (np.tile(stretch, 2) * numbers).tolist()}


def _require_same_way_up(
    comparator: Comparator, sample: Sample, labelled: Size | None, seen: Size
) -> None:
    if labelled and labelled != seen:
        sizes = f"labelled at {labelled[1]} x {labelled[0]}, and read at {seen[1]} x {seen[0]}"
        raise Unjudged(
            f"{comparator.entry.where('samples')}: {sample.place} was {sizes}",
            [
                "It has an EXIF turn, which either its labels or the task's `encode` ignores.",
                "Save the pictures the way up that they were labelled, with no EXIF orientation.",
            ],
            blocking=True,
        )
