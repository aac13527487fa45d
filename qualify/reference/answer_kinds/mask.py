"""A class for each pixel of a picture."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from qualify.config.sample_file import SampleError
from qualify.config.samples import Sample
from qualify.metrics.miou import IGNORED
from qualify.portable.answers import packed
from qualify.portable.judge.rule import Rule
from qualify.reference.answer_kinds._base import NeverEmpty, by_class, picks_class
from qualify.reference.masks import Masks


class Mask(NeverEmpty):
    name = "mask"
    is_on_picture = True

    @classmethod
    def fits(cls, rule: Rule, rank: int) -> bool:
        return (picks_class(rule) or rule.decision == "threshold") and rank == 4

    def _prepare(self) -> None:
        self._masks = Masks(self._entry, self._checkpoint, len(self._names), self._samples)

    def label_of(self, sample: Sample) -> dict[str, list[int]] | None:
        if not self._truth(sample):
            return None
        try:
            return packed(self._masks.of(sample))
        except SampleError as error:
            raise self._misfit(sample, str(error)) from None

    @classmethod
    def summary(cls, labels: list[Any], names: Sequence[str]) -> str:
        pixels = sum(sum(mask["runs"]) for mask in labels)
        called = dict(enumerate(names if len(names) > 1 else ())) | {IGNORED: "ignored"}
        shares: Any = Counter()
        for mask in labels:
            for value, run in zip(mask["values"], mask["runs"]):
                shares[called.get(value, f"class {value}")] += run / pixels
        return f"{len(labels):,} masks, whose pixels are {by_class(shares, '{:.1%}')}"


KIND = Mask
