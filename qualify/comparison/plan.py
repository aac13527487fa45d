"""The cases that one model is tried on. `cases`, `token_cases` and `sweep` are public."""

from collections.abc import Callable
from fnmatch import fnmatchcase

import numpy as np

from qualify.candidate.candidate import Candidate
from qualify.cases import boundaries, sweep
from qualify.cases.case import Case, case_id
from qualify.cases.space import TOKEN_BUDGET
from qualify.comparison import analysis, branch_search
from qualify.config.samples import Sample
from qualify.errors import suggest
from qualify.evidence import Caveat, OneWayBranch, RequiredPath
from qualify.portable.arrays import Shape, describe_shape
from qualify.portable.judge.result import DRAWN
from qualify.reference.reference import Reference
from qualify.regimes.choosing import every_size, regime_cases
from qualify.regimes.partition import Regimes
from qualify.run import computed_once

# A shape past the budget is still run if it has few enough tokens, or else takes little enough.
_MOST_TOKENS = 4 * TOKEN_BUDGET
_MOST_WORK = 2e12  # In multiply-adds.
_MOST_BYTES = 2 << 30  # Of the graph's tensors at one time.


class Plan:
    def __init__(self, reference: Reference, candidate: Candidate | None = None) -> None:
        """Without a file yet, it is the plan that a healthy export will most likely get."""
        self._reference, self._candidate, self._run = reference, candidate, reference.run
        self._policy = (candidate or reference.entry).policy
        self._groups: dict[str, str] = {}

    def cases(self, *groups: str) -> list[Case]:
        """The cases of these groups. A model may have none."""
        return [case for group in groups for case in self.group(group)]

    def token_cases(self, tokens: list[int]) -> list[Case]:
        """Rows that hold these tokens. The first are also alone, where a change shows best."""
        space, parts = self._reference.space, [*([token] for token in tokens[:4]), tokens]
        cases = [case for part in parts for case in boundaries.token_cases(space, part)]
        return self.named("tokens", cases)

    def sweep(self, fails: Callable[[Case], bool]) -> Case | None:
        """The smallest case for which `fails` is true, among those that hypothesis draws."""

        def drawn(case: Case) -> bool:
            return fails(*self.named("sweep", [case]))

        return sweep.find_failure(self._reference.space, self._run.depth, self._run.seed, drawn)

    def standard_cases(self) -> list[Case]:
        """Those that a healthy file is run on, about in the order of the tests."""
        drawn = sweep.drawn(self._reference.space, self._run.depth, self._run.seed)
        groups = (*self._given.values(), *self._planned.values(), drawn)
        return [case for group in groups for case in group]

    def group(self, name: str) -> list[Case]:
        if name == "small":
            return [self.group("ragged")[0], self.group("few-short")[0]]
        if name == "branches":
            return self.named(name, self._branches.cases)
        groups = self._given if name in self._given else self._planned
        if name not in groups:
            known = [*self._given, *groups, "small", "branches"]
            raise ValueError(f"no group {name!r}. {suggest(name, known)}")
        return self.named(name, groups[name])

    def group_of(self, case: Case) -> str:
        return self._groups.get(case_id(case), "regressions")

    def samples_of(self, case: Case) -> list[Sample]:
        """Empty for a case that is no batch of the entry's samples."""
        return self._samples_by_case.get(case_id(case), []) if len(case.inputs) else []

    def turned_by(self, case: Case) -> list[str]:
        """The branches that a given or drawn case turns, and the search for such cases did not."""
        searched = case.shape and self.group_of(case) not in ("regressions", DRAWN)
        if searched or not self._branches.one_way:
            return []
        return branch_search.turned_by(self._reference.runs, case, self._branches.one_way)

    @computed_once
    def _samples_by_case(self) -> dict[str, list[Sample]]:
        return {case_id(case): samples for case, samples in self.sample_batches}

    @computed_once
    def _branches(self) -> branch_search.Branches:
        if self._run.depth == "smoke":
            return branch_search.Branches()
        found = branch_search.search(self._reference)
        for place in found.one_way:
            self._run.send(OneWayBranch(place))
        return found

    def named(self, group: str, cases: list[Case]) -> list[Case]:
        """The same cases, each now known by this group unless it has one."""
        for case in cases:
            self._groups.setdefault(case_id(case), group)
        return cases

    @computed_once
    def _given(self) -> dict[str, list[Case]]:
        saved = [self._run.saved_case] if self._run.saved_case else []
        return {"samples": [case for case, _ in self.sample_batches], "saved": saved}

    @computed_once
    def _planned(self) -> dict[str, list[Case]]:
        space, found = self._reference.space, self._regimes()
        lean = self._run.depth == "standard" and not found.gaps
        groups = boundaries.plan(space, self._run.depth, self._policy.exact, lean)
        masked = self._reference.facts.has_mask
        groups["regimes"] = list(regime_cases(space, found, masked, self._affordable))
        if found.gaps and not self._reference.facts.space.is_loop:
            groups["regimes"] += every_size(space)
        if space.over_budget(largest := space.nearest(space.largest)):
            # Where every path is known and run, the largest shape can show nothing more.
            if found.gaps and self._is_small(largest):
                groups["regimes"].append(space.ragged(largest))
            elif self._candidate:
                self._run.caveat("corners", boundaries.about_largest_corner(space))
        groups["device-only"] = []
        if lean and self._reference.facts.rows_independent:
            # More rows in the same regime show nothing new here, but they can on a GPU.
            corners = groups["many-long"]
            shapes = (space.within(dict(case.shape), 2 * space.allowance) for case in corners)
            groups["many-long"] = list(map(space.ragged, shapes))
            groups["device-only"] = [case for case in corners if case not in groups["many-long"]]
        return groups

    def _regimes(self) -> Regimes:
        if self._run.depth == "smoke":
            return Regimes()
        if self._reference.facts.space.is_loop:  # The sign-off's `basis` says so.
            return Regimes(gaps=["the code of a loop is not read"])
        if self._candidate is None:
            return Regimes(gaps=list(analysis.torch_side(self._reference).gaps))
        found = analysis.regimes(self._reference, self._candidate)
        self._run.send(found)
        for gap in found.gaps[:3]:
            text = f"Not every path through the model is known, so more shapes were tried: {gap}."
            self._run.caveat("paths-unread", text)
        for regime in found.regimes:
            self._require_path(regime.cheapest)
        return found

    def _require_path(self, shape: Shape) -> None:
        start = describe_shape(shape)
        if any(fnmatchcase(start, pattern) for pattern in self._reference.entry.waived_paths):
            text = f"The path through the model that starts at {start} did not have to be run."
            self._run.send(Caveat("waived-path", text, urgent=True))
        else:
            self._run.send(RequiredPath(shape, too_large=not self._affordable(shape)))

    def _affordable(self, shape: Shape) -> bool:
        space = self._reference.space
        within_budget = not space.over_budget(shape) or space.tokens(shape) <= _MOST_TOKENS
        return within_budget or self._is_small(shape)

    def _is_small(self, shape: Shape) -> bool:
        """Whether the model's own work and memory at this shape are modest, whatever its tokens."""
        if self._candidate is None or self._reference.space.work(shape) > _MOST_WORK:
            return False
        parts = self._candidate.parts.values()
        footprints = (part.findings.footprint(part.dims_at(shape)) for part in parts)
        return all(footprint.activation_bytes <= _MOST_BYTES for footprint in footprints)

    @computed_once
    def sample_batches(self) -> list[tuple[Case, list[Sample]]]:
        """The first sample alone, then the rest in batches of like length."""
        rows = self._reference.samples_in_a_batch
        used = list(self._reference.samples.used[: 9 if self._run.depth == "smoke" else None])
        # A quantised file is judged on these batches, so they keep their heavy padding.
        rest = used[1:] if self._policy.trusts_samples_only else sorted(used[1:], key=text_length)
        groups = [used[:1], *(rest[at : at + rows] for at in range(0, len(rest), rows))]
        return [(Case(inputs=[item.value for item in group]), group) for group in groups if group]


def text_length(sample: Sample) -> int:
    value = sample.value
    if isinstance(value, dict) and all(isinstance(own, np.ndarray) for own in value.values()):
        return sum(array.size for array in value.values())
    return len(str(value)) if isinstance(value, str | list | tuple | dict) else 0
