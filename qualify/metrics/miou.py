"""Each class's intersection over union, of all pixels together, and then their mean."""

from typing import Any

import numpy as np

from qualify.metrics._metric import Metric, mean_over, summed
from qualify.portable.answers import UNSEEN, unpacked

IGNORED = 255  # The usual value of a mask's unlabelled pixels.


def _score_sample(label: Any, answer: Any) -> dict[str, list[int]]:
    """Return [intersection, union] in pixels, for each class that either mask has."""
    labelled = unpacked(label)
    predicted = unpacked(answer)
    counted = (labelled != IGNORED) & (predicted != UNSEEN)
    labelled = labelled[counted]
    predicted = predicted[counted]
    classes = max(labelled.max(initial=0), predicted.max(initial=0)) + 1
    intersection = np.bincount(predicted[predicted == labelled], minlength=classes)
    in_label = np.bincount(labelled, minlength=classes)
    in_answer = np.bincount(predicted, minlength=classes)
    union = in_label + in_answer - intersection
    return {
        str(index): [int(intersection[index]), int(union[index])] for index in np.flatnonzero(union)
    }


def _by_class(sample_scores: list[Any]) -> dict[str, float]:
    totals = summed(sample_scores)
    return {name: float(intersection / union) for name, (intersection, union) in totals.items()}


METRIC = Metric("mIoU", "min_miou", ("mask",), _score_sample, mean_over(_by_class), _by_class)
