"""F1 over whole entities, as CoNLL scores them: the type and both ends must be right."""

from typing import Any

from qualify.metrics._metric import Metric, summed


def entities(tags: list[str]) -> set[tuple[str, int, int]]:
    """From IOB, IOBES or BILOU tags. A tag without a prefix continues its like."""
    found: list[tuple[str, int, int]] = []
    is_open = False
    for at, tag in enumerate(tags):
        prefix, kind = (tag[0], tag[2:]) if tag[1:2] in ("-", "_") else ("I", tag)
        if tag != "O":
            continues = is_open and found[-1][0] == kind and prefix not in "BSU"
            found.append((kind, found.pop()[1] if continues else at, at))
        is_open = tag != "O" and prefix not in "ELSU"
    return set(found)


def _score_sample(label: list[str], answer: list[str]) -> dict[str, list[int]]:
    """For each type: twice the entities that both have, and those that each has."""
    wanted, got = entities(label), entities(answer)
    each = [{entity[0]: [entity in wanted & got, 1]} for entity in (*wanted, *got)]
    return {kind: counts.tolist() for kind, counts in summed(each).items()}


def _figure(sample_scores: list[Any]) -> float:
    counts = summed(sample_scores).values()
    return float(sum(both for both, _ in counts) / max(sum(each for _, each in counts), 1))


def _by_class(sample_scores: list[Any]) -> dict[str, float]:
    return {kind: float(both / each) for kind, (both, each) in summed(sample_scores).items()}


METRIC = Metric("entity F1", "min_f1", ("tags",), _score_sample, _figure, _by_class)
