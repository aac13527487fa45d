"""Word error rate, without regard to letter case or punctuation."""

from typing import Any

from qualify.metrics._metric import Metric, ratio_of_sums
from qualify.metrics._texts import plain


def edits(process: str, label: str, answer: str) -> list[int]:
    """How many turn the label into the answer, and the label's length."""
    import jiwer

    found: Any = getattr(jiwer, process)(plain(label), plain(answer))
    kept = found.substitutions + found.deletions
    return [kept + found.insertions, kept + found.hits]


def _score_sample(label: str, answer: str) -> list[int]:
    return edits("process_words", label, answer)


METRIC = Metric("WER", "max_wer", ("text",), _score_sample, ratio_of_sums, library="jiwer")
