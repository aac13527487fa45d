"""F1 over whole entities, as CoNLL scores them: the type and both ends must be right."""

from typing import Any

from qualify.metrics._metric import Metric, summed

_STARTING_PREFIXES = "BSU"  # Begin, single and unit.
_ENDING_PREFIXES = "ELSU"  # End, last, single and unit.


def entities(tags: list[str]) -> set[tuple[str, int, int]]:
    """Return the type, first word and last word of each entity in IOB, IOBES or BILOU tags.

    B-PER I-PER O gives ("PER", 0, 1). A tag without a prefix counts as one with I-.
    """
    spans: list[tuple[str, int, int]] = []
    is_open = False  # Whether the next word may continue the last entity.
    for position, tag in enumerate(tags):
        if tag == "O":
            is_open = False
            continue
        prefix, entity_type = _split_tag(tag)
        start = position
        if is_open and spans[-1][0] == entity_type and prefix not in _STARTING_PREFIXES:
            _, start, _ = spans.pop()
        spans.append((entity_type, start, position))
        is_open = prefix not in _ENDING_PREFIXES
    return set(spans)


def _split_tag(tag: str) -> tuple[str, str]:
    """Return a tag's prefix and its type: "B" and "PER" for B-PER."""
    if tag[1:2] in ("-", "_"):
        return tag[0], tag[2:]
    return "I", tag


def _score_sample(label: list[str], answer: list[str]) -> dict[str, list[int]]:
    """Return each type's F1 as a fraction: [2 x matched, labelled + predicted]."""
    labelled = entities(label)
    predicted = entities(answer)
    matched = labelled & predicted
    fractions = []
    for entity in (*labelled, *predicted):
        entity_type = entity[0]
        fractions.append({entity_type: [1 if entity in matched else 0, 1]})
    return {entity_type: counts.tolist() for entity_type, counts in summed(fractions).items()}


def _figure(sample_scores: list[Any]) -> float:
    """Return F1 over the entities of all types together."""
    fractions = summed(sample_scores).values()
    matched = sum(numerator for numerator, _ in fractions)
    total = sum(denominator for _, denominator in fractions)
    return float(matched / max(total, 1))


def _by_class(sample_scores: list[Any]) -> dict[str, float]:
    fractions = summed(sample_scores)
    return {name: float(matched / total) for name, (matched, total) in fractions.items()}


METRIC = Metric("entity F1", "min_f1", ("tags",), _score_sample, _figure, _by_class)
