"""Brings a transcript and its label to one spelling, before their words are compared."""

import unicodedata
from dataclasses import replace
from typing import Any

from qualify.metrics._metric import Metric


def composed(text: str) -> str:
    """Return the text without letter case, and with each accent joined to its letter."""
    return unicodedata.normalize("NFC", text.casefold())


def plain(text: str) -> str:
    """Return the text without letter case or punctuation. A dash or a slash parts two words."""
    letters = []
    for letter in composed(text):
        category = unicodedata.category(letter)
        if category == "Pd" or letter == "/":  # Pd is Unicode's category of dashes.
            letters.append(" ")
        elif not category.startswith("P"):
            letters.append(letter)
    return " ".join("".join(letters).split())


def normalised(metric: Metric, settings: dict[str, Any] | None) -> Metric:
    """Return the metric with Whisper's normaliser before it, as Whisper's results are published.

    `settings` come from the task's `transcript_normaliser`. Without them, or for a metric that is
    not an error rate of texts, the metric is returned as it is.
    """
    if not settings or metric.kinds != ("text",):
        return metric
    from transformers.models.whisper import english_normalizer as whisper

    english = whisper.EnglishTextNormalizer(settings["spellings"])
    normalise = english if settings["is_english"] else whisper.BasicTextNormalizer()

    def score_sample(label: str, answer: str) -> Any:
        return metric.score_sample(normalise(composed(label)), normalise(composed(answer)))

    return replace(metric, score_sample=score_sample)
