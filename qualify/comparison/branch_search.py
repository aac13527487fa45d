"""Looks for inputs whose values make the PyTorch code do other things than usual inputs do.

An exporter traces one side of `if x.max() > 6:`, so the file must be tried on both. Such a line,
at which values leave PyTorch for Python, is called an *exit*. The search runs one shape with many
contents, and keeps each case that goes a new way at some exit. An exit that no case turns is then
given made-up answers, to see whether its other side would compute anything else.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase

from qualify.cases.case import Case
from qualify.reference.branches import Exit, Forced, Pass
from qualify.reference.facts import Facts
from qualify.reference.reference import Reference
from qualify.reference.runs import Runs

# The size of the small batch with which the search starts.
_START_ROWS = 2
_START_TOKENS = 19
# What is done to an input of floats. The mildest come first, since FP16 may not hold a wild one.
_CHANGES = (
    *("* 2", "* 0.5", "* -1", "+ 1", "+ -1", "* 4", "* 0.1", "* 10", "+ 10", "+ -10", "* 0"),
    *("* 100", "* 0.001", "+ 1000", "+ -1000", "* 10000", "* 1e-08", "* 1e+08"),
)
_INTEGERS = (0, 1, -1, 10_000)
_FLOATS = (0, 1e30, -1e30, math.nan)
# A test of an array's spread needs one that alternates, and a count needs one odd value.
_ARRAYS = (1, *_FLOATS, (1e4, -1e4, 1e4), (0, 1), (1e4, 0))
# The made-up answers, by `Exit.kind`.
_FORCED_ANSWERS: dict[str, tuple[float | tuple[float, ...], ...]] = {
    "bool": (0, 1),
    "int": _INTEGERS,
    "size": _INTEGERS,
    "float": _FLOATS,
    "array": _ARRAYS,
}


@dataclass
class Branches:
    """What the search found."""

    cases: list[Case] = field(default_factory=list)  # Between them, they go each way that was seen.
    # The branches in the user's own code that no case turned, by file and line.
    one_way: dict[str, Exit] = field(default_factory=dict)


class _Coverage:
    """The exits that passes have reached, and the ways that they went there, by file and line."""

    def __init__(self, waived: Sequence[str]) -> None:
        self._waived = waived  # Glob patterns of the exits to ignore.
        self.first_reached: dict[str, tuple[Case, Pass]] = {}
        self.ways: dict[str, set[str]] = {}

    def add(self, case: Case, seen: Pass, is_usual_trace: bool) -> bool:
        """Note the exits of one case's pass, and return whether it went a new way at any."""
        is_new = False
        for place, line in seen.exits.items():
            if any(fnmatchcase(place, pattern) for pattern in self._waived):
                continue
            self.first_reached.setdefault(place, (case, seen))
            # A bool shows its way itself. For any other value, only what ran afterwards does.
            if line.taken:
                way = line.taken
            elif is_usual_trace:
                way = "usual trace"
            else:
                way = f"other trace {seen.steps}"
            known_ways = self.ways.setdefault(place, set())
            if way not in known_ways:
                known_ways.add(way)
                is_new = True
        return is_new


def search(reference: Reference) -> Branches:
    """Return cases on each side of the model's branches, and the branches that none could turn."""
    runs = reference.runs
    coverage = _Coverage(reference.entry.waived_branches)
    cases = []
    for start in _starting_cases(reference):
        usual = runs.watched(runs.batch(start))
        exits_before = len(coverage.first_reached)
        if not (usual and coverage.add(start, usual, is_usual_trace=True)):
            continue
        cases.append(start)
        if len(coverage.first_reached) == exits_before:
            continue  # Other values have been tried on all its exits already.
        for case in _with_other_values(start, reference.facts):
            seen = runs.watched(runs.batch(case))
            if seen and coverage.add(case, seen, is_usual_trace=seen.traces_like(usual)):
                cases.append(case)

    one_way = {}
    for place, (case, seen) in coverage.first_reached.items():
        line = seen.exits[place]
        if len(coverage.ways[place]) == 1 and line.own and _matters(runs, case, seen, place):
            one_way[place] = line
    turned_any = any(len(ways) > 1 for ways in coverage.ways.values())
    return Branches(cases if turned_any else [], one_way)


def _starting_cases(reference: Reference) -> list[Case]:
    space = reference.space
    starts = [space.ragged(space.example(_START_ROWS, _START_TOKENS))]
    if reference.entry.runs_own_code:  # Such code may branch at only some sizes.
        smallest = space.nearest(next(space.corners()))
        large = space.within(space.largest, space.allowance)
        starts += [Case(smallest), space.ragged(large)]
    return starts


def _with_other_values(start: Case, facts: Facts) -> Iterator[Case]:
    """Yield cases of the same shape as `start`, so that only their values can change the pass."""
    space = facts.space
    yield replace(start, rows={})  # No row is padded.
    yield space.ragged(dict(start.shape))
    for content in space.contents[1:]:
        yield replace(start, content=content)
    float_inputs = [
        name
        for name, tensor in facts.inputs.items()
        if "float" in tensor.dtype and not tensor.implied
    ]
    for change in _CHANGES:
        for name in float_inputs:
            yield replace(start, content=f"{name} {change}")
    for content in space.stress_contents:
        yield replace(start, content=content)


def _matters(runs: Runs, case: Case, usual: Pass, place: str) -> bool:
    """Whether another answer at an exit changes the pass. One that only raises or logs does not."""
    kind = usual.exits[place].kind
    batch = runs.batch(case)
    passes = [runs.watched(batch, Forced(place, kind, answer)) for answer in _FORCED_ANSWERS[kind]]
    changed = [seen for seen in passes if seen and not seen.traces_like(usual)]
    if kind == "bool":
        return bool(changed)
    # Where the answer only turns a later test, that test is the branch, and it is judged itself.
    return any(not _turns_a_test(seen, usual) for seen in changed)


def _turns_a_test(seen: Pass, usual: Pass) -> bool:
    """Whether a test in the user's code, which both passes reach, goes differently in them."""
    return any(
        line.own and line.taken != usual.exits[place].taken
        for place, line in seen.exits.items()
        if place in usual.exits
    )


def turned_by(runs: Runs, case: Case, one_way: dict[str, Exit]) -> list[str]:
    """Return those of the `one_way` branches at which this case goes another way."""
    batch = runs.batch(case)
    seen = runs.watched(batch)
    usual = runs.watched(runs.batch(Case(batch.shape)))
    if not seen:
        return []
    trace_differs = usual is not None and not seen.traces_like(usual)
    turned = []
    for place, line in seen.exits.items():
        if place not in one_way:
            continue
        # A bool shows its way itself. For any other value, only what ran afterwards does.
        is_turned = (line.taken != one_way[place].taken) if line.taken else trace_differs
        if is_turned:
            turned.append(place)
    return turned
