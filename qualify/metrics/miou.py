"""Each class's intersection over union, of all pixels together, and then their mean."""

from typing import Any

import numpy as np

from qualify.metrics._metric import Metric, mean_over, summed
from qualify.portable.answers import UNSEEN, unpacked

IGNORED = 255


def _score_sample(label: Any, answer: Any) -> dict[str, list[int]]:
    wanted, got = unpacked(label), unpacked(answer)
    counted = (wanted != IGNORED) & (got != UNSEEN)
    wanted, got = wanted[counted], got[counted]
    count = max(wanted.max(initial=0), got.max(initial=0)) + 1
    both, *each = (np.bincount(a, minlength=count) for a in (got[got == wanted], wanted, got))
    either = each[0] + each[1] - both
    return {str(at): [int(both[at]), int(either[at])] for at in np.flatnonzero(either)}


def _by_class(sample_scores: list[Any]) -> dict[str, float]:
    return {name: float(both / either) for name, (both, either) in summed(sample_scores).items()}


METRIC = Metric("mIoU", "min_miou", ("mask",), _score_sample, mean_over(_by_class), _by_class)
