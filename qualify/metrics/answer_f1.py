"""SQuAD's F1: the words that an answer shares with the nearest right one, averaged."""

import re
import string
from collections import Counter

import numpy as np

from qualify.metrics._metric import Metric
from qualify.metrics._texts import composed


def _words(text: str) -> Counter[str]:
    """Count a text's words as SQuAD does: without letter case, punctuation or articles."""
    bare = composed(text).translate(str.maketrans("", "", string.punctuation))
    return Counter(re.sub(r"\b(a|an|the)\b", " ", bare).split())


def _f1(answer: Counter[str], right_answer: Counter[str]) -> float:
    if not answer and not right_answer:
        return 1.0
    shared = answer & right_answer
    return 2 * shared.total() / (answer.total() + right_answer.total())


def _score_sample(label: list[str], answer: str) -> float:
    """Return the answer's best F1 with any right one. Where none is right, it must be empty."""
    answer_words = _words(answer)
    right_answers = [words for words in map(_words, label) if words] or [Counter()]
    return max(_f1(answer_words, right_answer) for right_answer in right_answers)


METRIC = Metric(
    title="answer F1",
    key="min_f1",
    kinds=("span",),
    score_sample=_score_sample,
    figure=lambda sample_scores: float(np.mean(sample_scores)),
)
