"""Word error rate, without regard to letter case or punctuation."""

from typing import Any

from qualify.metrics._metric import Metric, ratio_of_sums
from qualify.metrics._texts import plain


def edits(process: str, label: str, answer: str) -> list[int]:
    """Return [the edits that turn the label into the answer, the label's length].

    `process` names jiwer's function, and so says whether words or characters are counted.
    """
    import jiwer

    counts: Any = getattr(jiwer, process)(plain(label), plain(answer))
    missed = counts.substitutions + counts.deletions
    return [missed + counts.insertions, missed + counts.hits]


def _score_sample(label: str, answer: str) -> list[int]:
    return edits("process_words", label, answer)


METRIC = Metric("WER", "max_wer", ("text",), _score_sample, ratio_of_sums, library="jiwer")
