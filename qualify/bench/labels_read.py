"""What was read from the labels: in one line, and drawn on a few samples."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from qualify.bench.shown_rows import caption, labelled_picture
from qualify.config.samples import Sample
from qualify.evidence import ShownLabel
from qualify.metrics.entity_f1 import entities
from qualify.metrics.miou import IGNORED

_MOST_CLASSES = 8
_MOST_SHOWN = 4


def summary(kind: str, labels: list[Any], names: Sequence[str]) -> str:
    """It counts, and never quotes a sample."""
    count = len(labels)
    if kind == "objects":
        objects = Counter(item["label"] for label in labels for item in label)
        bare = f"; {labels.count([]):,} of the pictures have none" if [] in labels else ""
        return f"{count:,} pictures with {objects.total():,} objects: {_by_class(objects)}{bare}"
    if kind == "mask":
        return f"{count:,} masks, whose pixels are {_shares_of_pixels(labels, names)}"
    if kind == "tags":
        found = Counter(entity[0] for label in labels for entity in entities(label))
        return f"{count:,} sentences with {found.total():,} entities: {_by_class(found)}"
    if kind in ("class", "classes"):
        each = labels if kind == "class" else [name for label in labels for name in label]
        return f"{count:,} samples: {_by_class(Counter(each))}"
    if kind == "span":
        return f"{count:,} questions, of which {sum(not own for own in labels):,} have no answer"
    if kind == "numbers":
        values = np.concatenate(labels)
        return f"{count:,} samples with numbers from {values.min():.4g} to {values.max():.4g}"
    words = sum(len(str(label).split()) for label in labels)
    return f"{count:,} texts with {words:,} words in all, and {labels.count(''):,} with none"


def shown(kind: str, labelled: list[tuple[Sample, Any]]) -> list[ShownLabel]:
    """Samples whose labels hold something come first."""
    found = []
    for sample, label in sorted(labelled, key=lambda pair: not pair[1])[:_MOST_SHOWN]:
        if kind in ("objects", "mask") and isinstance(sample.value, Path):
            found.append(labelled_picture(sample, label))
        else:
            found.append(ShownLabel(caption(sample.value), caption(_worded(kind, sample, label))))
    return found


def _worded(kind: str, sample: Sample, label: Any) -> str:
    if kind == "tags" and sample.truth:
        words = sample.truth.words
        spans = sorted(entities(label), key=lambda entity: entity[1])
        return "; ".join(f"{' '.join(words[a : b + 1])}: {name}" for name, a, b in spans)
    return "; ".join(map(str, label)) if isinstance(label, list) else str(label)


def _by_class(counts: Counter[str], form: str = "{:,}") -> str:
    most = sorted(counts.items(), key=lambda item: (-item[1], item[0]))[:_MOST_CLASSES]
    listed = [f"{form.format(count)} {name}" for name, count in most]
    if others := len(counts) - len(most):
        listed.append(f"and {others:,} more classes")
    return ", ".join(listed) or "none"


def _shares_of_pixels(masks: list[Any], names: Sequence[str]) -> str:
    whole = sum(sum(mask["runs"]) for mask in masks)
    called = dict(enumerate(names if len(names) > 1 else ())) | {IGNORED: "ignored"}
    shares: Any = Counter()
    for mask in masks:
        for value, run in zip(mask["values"], mask["runs"]):
            shares[called.get(value, f"class {value}")] += run / whole
    return _by_class(shares, "{:.1%}")
