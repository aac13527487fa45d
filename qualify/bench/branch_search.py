"""Looks for inputs that take each of PyTorch's branches on values the other way."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase

from qualify.cases.case import Case
from qualify.reference.branches import Way
from qualify.reference.facts import Facts
from qualify.reference.reference import Reference

# The mildest first, since a wild input may be more than FP16 can hold.
_CHANGES = (
    *("* 2", "* 0.5", "* -1", "+ 1", "+ -1", "* 4", "* 0.1", "* 10", "+ 10", "+ -10", "* 0"),
    *("* 100", "* 0.001", "+ 1000", "+ -1000", "* 10000", "* 1e-08", "* 1e+08"),
)


@dataclass
class Found:
    cases: list[Case] = field(default_factory=list)  # Between them, they go each way.
    one_way: list[Way] = field(default_factory=list)  # The user's own, where nothing else did.


def search(reference: Reference) -> Found:
    runs, space, entry = reference.runs, reference.space, reference.entry
    seen: dict[str, dict[Way, Case]] = {}

    def run(case: Case) -> None:
        for way in runs.ways(runs.batch(case)) or ():
            if not any(fnmatchcase(way.place, pattern) for pattern in entry.waived_branches):
                seen.setdefault(way.place, {}).setdefault(way, case)

    run(space.ragged(space.example(2, 19)))
    if ":" in entry.task or entry.trust_remote_code:  # Such code may branch at only some sizes.
        run(Case(space.nearest(next(space.corners()))))
        run(space.ragged(space.within(space.largest, space.allowance)))
    found, searched = Found(), set()
    while pending := [place for place in seen if place not in searched]:
        searched.add(place := pending[0])
        (way, start), *_ = seen[place].items()
        for case in _variants(start, reference.facts):
            if len(seen[place]) == 1:
                run(case)
        # A branch whose other side raises an error guards against inputs that nobody serves.
        if len(seen[place]) == 1 and way.own and runs.ways(runs.batch(start), place) is not None:
            found.one_way.append(way)
    found.cases = [case for ways in seen.values() if len(ways) > 1 for case in ways.values()]
    found.one_way = [way for way in found.one_way if len(seen[way.place]) == 1]
    return found


def _variants(start: Case, facts: Facts) -> Iterator[Case]:
    space = facts.space
    yield from (replace(start, rows={}), space.ragged(dict(start.shape)))
    yield from (replace(start, content=content) for content in space.contents[1:])
    floats = [name for name, tensor in facts.inputs.items() if "float" in tensor.dtype]
    yield from (replace(start, content=f"{name} {how}") for how in _CHANGES for name in floats)
    yield from (replace(start, content=content) for content in space.stress_contents)
