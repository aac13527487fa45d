"""SQuAD's F1: the words that an answer shares with the nearest right one, averaged."""

import re
import string
from collections import Counter

import numpy as np

from qualify.metrics._metric import Metric
from qualify.metrics._texts import composed


def _words(text: str) -> Counter[str]:
    bare = composed(text).translate(str.maketrans("", "", string.punctuation))
    return Counter(re.sub(r"\b(a|an|the)\b", " ", bare).split())


def _score_sample(label: list[str], answer: str) -> float:
    got = _words(answer)
    rights = [words for words in map(_words, label) if words] or [Counter()]
    return max(
        2 * (got & right).total() / (got.total() + right.total()) if got or right else 1.0
        for right in rights
    )


METRIC = Metric(
    "answer F1",
    "min_f1",
    ("span",),
    _score_sample,
    lambda sample_scores: float(np.mean(sample_scores)),
)
