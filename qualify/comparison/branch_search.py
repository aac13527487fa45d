"""Looks for inputs on which PyTorch's code does other things than on the usual ones."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase

from qualify.cases.case import Case
from qualify.reference.branches import Exit, Forced, Pass
from qualify.reference.facts import Facts
from qualify.reference.reference import Reference
from qualify.reference.runs import Runs

# The mildest first, since a wild input may be more than FP16 can hold.
_CHANGES = (
    *("* 2", "* 0.5", "* -1", "+ 1", "+ -1", "* 4", "* 0.1", "* 10", "+ 10", "+ -10", "* 0"),
    *("* 100", "* 0.001", "+ 1000", "+ -1000", "* 10000", "* 1e-08", "* 1e+08"),
)
_WHOLE = (0, 1, -1, 10_000)
_REAL = (0, 1e30, -1e30, math.nan)
# A test of an array's spread needs one that alternates, and a count needs one odd value.
_ARRAYS = (1, *_REAL, (1e4, -1e4, 1e4), (0, 1), (1e4, 0))
_FORCED: dict[str, tuple[float | tuple[float, ...], ...]] = {
    "bool": (0, 1),
    "int": _WHOLE,
    "size": _WHOLE,
    "float": _REAL,
    "array": _ARRAYS,
}


@dataclass
class Branches:
    cases: list[Case] = field(default_factory=list)  # Between them, they go each way.
    one_way: dict[str, Exit] = field(default_factory=dict)  # The user's own, that nothing turned.


def search(reference: Reference) -> Branches:
    runs, space, entry = reference.runs, reference.space, reference.entry
    starts = [space.ragged(space.example(2, 19))]
    if entry.runs_own_code:  # Such code may branch at only some sizes.
        starts.append(Case(space.nearest(next(space.corners()))))
        starts.append(space.ragged(space.within(space.largest, space.allowance)))
    found, met = Branches(), dict[str, tuple[Case, Pass]]()
    taken: dict[str, set[str]] = {}  # At each exit: what was seen of it, or after it.

    def note(case: Case, seen: Pass, differs: bool) -> bool:
        """Whether the pass shows anything new."""
        before = sum(map(len, taken.values()))
        for place, line in seen.exits.items():
            if not any(fnmatchcase(place, pattern) for pattern in entry.waived_branches):
                met.setdefault(place, (case, seen))
                way = line.taken or f"{differs} {seen.steps * differs}"
                taken.setdefault(place, set()).add(way)
        return sum(map(len, taken.values())) > before

    for start in starts:
        usual, known = runs.watched(runs.batch(start)), len(met)
        if not (usual and note(start, usual, False)):
            continue
        found.cases.append(start)
        for case in _variants(start, reference.facts) if len(met) > known else ():
            seen = runs.watched(runs.batch(case))
            if seen and note(case, seen, not seen.traces_like(usual)):
                found.cases.append(case)
    for place, (case, seen) in met.items():
        line = seen.exits[place]
        if len(taken[place]) == 1 and line.own and _matters(runs, case, seen, place):
            found.one_way[place] = line
    return found if any(len(ways) > 1 for ways in taken.values()) else replace(found, cases=[])


def _matters(runs: Runs, case: Case, usual: Pass, place: str) -> bool:
    """Whether another answer there changes the pass. One that only raises or logs does not."""
    kind, batch = usual.exits[place].kind, runs.batch(case)
    passes = (runs.watched(batch, Forced(place, kind, answer)) for answer in _FORCED[kind])
    changed = [seen for seen in passes if seen and not seen.traces_like(usual)]
    if kind == "bool":
        return bool(changed)
    # Where the answer only turns a later test, that test is the branch, and it is judged itself.
    return any(not _turns_a_test(seen, usual) for seen in changed)


def _turns_a_test(seen: Pass, usual: Pass) -> bool:
    shared = seen.exits.keys() & usual.exits.keys()
    return any(seen.exits[p].own and seen.exits[p].taken != usual.exits[p].taken for p in shared)


def _variants(start: Case, facts: Facts) -> Iterator[Case]:
    """Of the same shape, so that only their values can change the pass."""
    space = facts.space
    yield from (replace(start, rows={}), space.ragged(dict(start.shape)))
    yield from (replace(start, content=content) for content in space.contents[1:])
    floats = [
        name
        for name, tensor in facts.inputs.items()
        if "float" in tensor.dtype and not tensor.implied
    ]
    yield from (replace(start, content=f"{name} {how}") for how in _CHANGES for name in floats)
    yield from (replace(start, content=content) for content in space.stress_contents)


def turned_by(runs: Runs, case: Case, one_way: dict[str, Exit]) -> list[str]:
    """Those of these places at which a case of the user's goes another way."""
    batch = runs.batch(case)
    seen, usual = runs.watched(batch), runs.watched(runs.batch(Case(batch.shape)))
    differs = bool(seen and usual and not seen.traces_like(usual))
    exits = seen.exits.items() if seen else ()
    return [
        place
        for place, line in exits
        if place in one_way and (line.taken != one_way[place].taken if line.taken else differs)
    ]
