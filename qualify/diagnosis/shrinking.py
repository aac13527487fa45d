"""Finds the smallest failing case and the nearest passing one, in a bounded number of runs."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from qualify.cases.batches import row_alone
from qualify.cases.case import Case, case_id, sample_id
from qualify.comparison.comparator import Comparator
from qualify.errors import Unjudged
from qualify.portable.arrays import Shape
from qualify.portable.logs import log_giving_up

MOST_RUNS = 64
_JUMP = 5  # An error that grows this many times from one size to the next is sudden.
_REDRAWS = 8  # Of the smallest case, to tell whether its content or its shape makes it fail.
_MOST_ROWS_ALONE = 16


@dataclass
class Smallest:
    """The smallest failing case that was found, and what it takes to make it fail."""

    case: Case
    boundary: list[str]  # Sentences such as "fails from sequence 301; 300 passes".
    needs_padding: bool = False
    needs_rows: bool = False
    needs_content: bool = False
    needs_shape: bool = False  # Another shape passes.
    edge: tuple[str, int] | None = None  # A row's first failing size, if the one below passes.
    sudden: bool = False  # The error jumps there, and has not just grown past its limit.
    passes: Shape = field(default_factory=dict)  # The sizes that differ in the nearest that passes.

    @property
    def always_fails(self) -> bool:
        return not (self.needs_shape or self.needs_padding or self.needs_content)


class Shrinker:
    """Simplifies a failing case: its content first, then its padding, and then each axis."""

    def __init__(self, comparator: Comparator) -> None:
        self.comparator, self.space = comparator, comparator.reference.space
        self.runs = 0

    def verdict(self, case: Case) -> bool | None:
        """Whether the case fails. None when the runs are spent or PyTorch cannot run it."""
        self.runs += 1
        if self.runs > MOST_RUNS:
            return None
        try:
            return bool(self.comparator.result(case).fault)
        except Unjudged as error:
            log_giving_up("a smaller case", error)
            return None

    def shrink(self, start: Case) -> Smallest:
        """The smallest case that fails as `start` does."""
        case = start if start.shape else self._generated_twin(start)
        if case is None:
            return self._one_sample(start)
        smallest = Smallest(start, [])
        natural = replace(case, content="natural")
        if case != natural:
            smallest.needs_content = not self.verdict(natural)
            case = case if smallest.needs_content else natural
        if case.rows:
            unpadded = replace(case, rows={})
            smallest.needs_padding = not self.verdict(unpadded)
            case = case if smallest.needs_padding else unpadded
        for axis in self.space.axes:
            case = self._shrink_axis(case, axis, smallest)
        if smallest.needs_content and case.content.startswith("tokens:"):
            case = self._one_token(case)
        if by_content := self._by_content(case):
            return by_content

        smallest.case = case
        if smallest.needs_padding:
            smallest.boundary.append("the same shape passes without padding")
        if smallest.needs_content:
            smallest.boundary.append(f"it takes {case.content!r} content; natural content passes")
        if smallest.always_fails:
            self._note_larger_pass(smallest)
        return smallest

    def _note_larger_pass(self, smallest: Smallest) -> None:
        """Say whether some larger shape passes, for a case that fails at the least one."""
        failing, passing = smallest.case.shape, self._nearest_pass(smallest.case)
        changed = [axis for axis in reversed(passing) if passing[axis] != failing[axis]]
        if not changed:
            smallest.boundary.append("no shape that was tried passes")
            smallest.passes = {}
            return
        fails_at = ", ".join(f"{axis} {failing[axis]}" for axis in changed)
        passes_at = ", ".join(f"{axis} {passing[axis]}" for axis in changed)
        smallest.boundary.append(f"fails at {fails_at}; {passes_at} passes")
        smallest.needs_shape = True
        smallest.passes = {axis: passing[axis] for axis in changed}

    def _by_content(self, case: Case) -> Smallest | None:
        """One failing row, if other rows of the same shape pass.

        Sizes change a row's content, so any boundary that was found is then only chance.
        """
        searched = self.runs
        self.runs = 0  # The search for a shape may have spent them all.
        missed = self.comparator.result(case).worst.misses
        rows = sorted(range(case.shape["batch"]), key=lambda at: at not in missed)
        alone = (row_alone(case, at, self.space) for at in rows[:_MOST_ROWS_ALONE])
        case = next((row for row in alone if self.verdict(row)), case)
        others = (replace(case, seed=case.seed + 1 + draw) for draw in range(_REDRAWS))
        passing = sum(self.verdict(other) is False for other in others)
        self.runs = searched
        if passing < 2:  # One may pass where a fault of the shape is near its limit.
            return None
        note = f"it takes this content; {passing} of {_REDRAWS} other draws of the same shape pass"
        return Smallest(case, [note], needs_content=True)

    def _generated_twin(self, start: Case) -> Case | None:
        """A generated case of the same sizes that fails too, since that can be resized."""
        batch = self.comparator.reference.runs.batch(start)
        rows = {axis: [row[axis] for row in batch.rows] for axis in batch.shape if axis != "batch"}
        twins = [
            Case(batch.shape, rows, c) for c in ("natural", "pair") if c in self.space.contents
        ]
        return next((twin for twin in twins if self.verdict(twin)), None)

    def _one_sample(self, start: Case) -> Smallest:
        """The one real sample that fails, for a fault that no generated rows show."""
        alone = (Case(inputs=[sample]) for sample in start.inputs[:_MOST_ROWS_ALONE])
        case = next((case for case in alone if self.verdict(case)), start)
        places = {sample_id(s.value): s.place for s in self.comparator.reference.samples.used}
        which = places.get(case_id(case), "this input")
        note = f"it takes {which}; generated rows of the same sizes pass"
        return Smallest(case, [note], needs_content=True)

    def _resized(self, case: Case, axis: str, size: int) -> Case:
        """The case with another size along one axis, and as much of its padding as fits."""
        shape: Shape = dict(case.shape) | {axis: size}
        if not case.rows:
            return replace(case, shape=self.space.nearest(shape) | {"batch": shape["batch"]})
        rows = {name: list(sizes) for name, sizes in case.rows.items()}
        if axis == "batch":  # Keep the most padded rows.
            order = sorted(range(case.shape["batch"]), key=next(iter(rows.values())).__getitem__)
            kept = sorted((order * size)[:size])
            rows = {name: [sizes[at] for at in kept] for name, sizes in rows.items()}
        elif axis in rows:
            full = case.shape[axis]
            rows[axis] = [size if live == full else min(live, size) for live in rows[axis]]
        return replace(case, shape=shape, rows=rows)

    def _shrink_axis(self, case: Case, axis: str, smallest: Smallest) -> Case:
        """The case at the least failing size along `axis`. What that shows goes in `smallest`."""
        allowed = self.space.sizes(axis)
        sizes = range(allowed[0], max(allowed[-1], case.shape[axis]) + 1, allowed.step)
        if case.shape[axis] not in sizes:
            return case

        def fails(index: int) -> bool | None:
            resized = self._resized(case, axis, sizes[index])
            return self.verdict(resized) if resized.shape[axis] == sizes[index] else None

        first_failing, last_passing = _bisect(0, sizes.index(case.shape[axis]), fails)
        failing = sizes[first_failing]
        shrunk = self._resized(case, axis, failing)
        if last_passing is None:
            return shrunk

        passing = sizes[last_passing]
        smallest.needs_shape = True
        smallest.passes = {axis: passing}
        if failing < allowed[-1] and fails(first_failing + 1) is False:
            above = sizes[first_failing + 1]
            smallest.boundary.append(f"fails at {axis} {failing}; {passing} and {above} pass")
        else:
            smallest.boundary.append(f"fails from {axis} {failing}; {passing} passes")
        if axis == "batch":
            smallest.needs_rows = True
        else:
            smallest.edge = axis, failing
            smallest.sudden = self._error_jumps(self._resized(case, axis, passing), shrunk)
        return shrunk

    def _error_jumps(self, passing: Case, failing: Case) -> bool:
        """Whether the error jumps between two neighbouring sizes, rather than creeping up."""
        results = [self.comparator.result(case) for case in (passing, failing)]
        if results[1].graph_is_wrong:
            results = [replace(result, deviations=result.without_qdq) for result in results]
        below, above = results[0].worst, results[1].worst
        # In low precision an error near the limit comes and goes with the values.
        is_exact = self.comparator.case_runners[-1].evaluator.variant.policy.exact
        floor = 0 if is_exact else 1
        return above.ratio > _JUMP * max(below.ratio, floor) or not above.measured

    def _one_token(self, case: Case) -> Case:
        """The case with as few of its special tokens as still fail, found by halving them."""
        tokens = case.content.removeprefix("tokens:").split(",")
        while len(tokens) > 1:
            halves = (tokens[: len(tokens) // 2], tokens[len(tokens) // 2 :])
            tries = ((half, replace(case, content=f"tokens:{','.join(half)}")) for half in halves)
            smaller = next((attempt for attempt in tries if self.verdict(attempt[1])), None)
            if smaller is None:
                break
            tokens, case = smaller
        return case

    def _nearest_pass(self, case: Case) -> Shape:
        """A larger shape that passes, found nearby or at a size that may be frozen. Or none."""
        graph, signature = self.comparator.candidate.graph, self.comparator.candidate.signature
        frozen = dict(self.comparator.candidate.artifact.origin.traced_shape)
        for ours, theirs in signature.binding.inputs.items():
            dims = zip(signature.inputs[ours].axes, graph.inputs[theirs].dims or ())
            frozen |= {
                axis: dim
                for axis, dim in dims
                if axis and axis in case.shape and isinstance(dim, int)
            }

        def above(axis: str, steps: int) -> Shape:
            return dict(case.shape) | {axis: case.shape[axis] + steps * self.space.axes[axis].step}

        shapes = [above(axis, 1) for axis in reversed(self.space.axes)]
        shapes += [dict(case.shape) | {axis: size} for axis, size in frozen.items()]
        shapes.append(dict(case.shape) | frozen)
        passed = [result.shape for result in self.comparator.results.values() if not result.fault]
        shapes += sorted(passed, key=self.space.tokens)[:2]
        shapes.append(self.space.largest | {"batch": case.shape["batch"]})
        crashes = self.comparator.result(case).fault == "crash"
        for axis in reversed(self.space.axes):  # A crash is cheap, so more are tried.
            steps = range(2, 4 if axis == "batch" or not crashes else 33)
            shapes += [above(axis, step) for step in steps]
        for shape in shapes:
            if not self.space.holds(shape):
                continue
            if not self.space.buildable(shape):
                shape = self.space.nearest(shape)
            if self.verdict(Case(shape)) is False:
                return shape
        return {}


def _bisect(low: int, failing: int, fails: Callable[[int], bool | None]) -> tuple[int, int | None]:
    """The least failing size that is found, and the passing size below it."""
    if failing <= low:
        return failing, None
    at_low = fails(low)
    if at_low:
        return low, None
    passing = low if at_low is False else None
    while failing - low > 1:
        middle = (low + failing) // 2
        result = fails(middle)
        if result:
            failing = middle
        else:
            low, passing = middle, middle if result is False else passing
    return failing, passing
