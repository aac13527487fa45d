"""Works out a sample's *context*: what it takes to put its outputs in the terms of its label.

A model gives boxes on its resized input, and a label has them on the picture. A model tags tokens,
and a label tags words. A context is plain JSON, so that the device can use it too.
"""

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
    """Return the sample's context, or None if it has no annotation for this kind of answer."""
    reference = comparator.reference
    truth = sample.truth
    if not truth or truth.kind != kind.name:
        return None
    if kind.is_on_picture:
        return _context_of_picture(comparator, sample, truth)
    token_places = reference.model.task.token_places(sample.value, truth.words)
    if not token_places:
        return token_places
    return token_places | {"may_abstain": truth.may_abstain or reference.samples.may_abstain}


def _context_of_picture(comparator: Comparator, sample: Sample, truth: Truth) -> dict[str, Any]:
    """Return a picture's context.

    Its "placement" has the two scales and two shifts that take the model's coordinates to the
    label's. "is_assumed" says that those could not be measured.
    """
    placement = comparator.reference.placement
    upright_size = size_of_picture(sample.value)
    seen_size = placement.seen_size(sample.value)
    is_mask = truth.kind == "mask"
    _require_same_way_up(comparator, sample, upright_size if is_mask else truth.drawn_on, seen_size)
    context: dict[str, Any] = {"size": upright_size} if is_mask else {}
    scales_and_shifts = comparator.reference.model.task.box_placement(sample.value)
    if scales_and_shifts is None:
        window = placement.window(seen_size)
        context["is_assumed"] = window is None
        if window is None:
            height, width = seen_size
            window = Window(width, height, left=0, top=0)
        scales_and_shifts = list(window)
        if truth.kind == "objects":
            context["input_size"] = placement.input_size(sample.value)
    # A label in shares was made into pixels of the upright picture, whichever way it was drawn.
    stretch_xy = np.divide(upright_size, seen_size)[::-1] if truth.in_shares else np.ones(2)
    context["placement"] = (np.tile(stretch_xy, 2) * scales_and_shifts).tolist()
    return context


def _require_same_way_up(
    comparator: Comparator, sample: Sample, labelled: Size | None, seen: Size
) -> None:
    """Raise `Unjudged` if the picture was labelled at another size than the task reads it at."""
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
