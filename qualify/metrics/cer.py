"""Character error rate, without regard to letter case or punctuation."""

from functools import partial

from qualify.metrics._metric import Metric, ratio_of_sums
from qualify.metrics.wer import edits

_score_sample = partial(edits, "process_characters")
METRIC = Metric("CER", "max_cer", ("text",), _score_sample, ratio_of_sums, library="jiwer")
