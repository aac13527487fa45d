"""`Plan`, which lists the cases that one model is tried on, in named groups.

A case describes one batch: a shape to generate, or some real samples. The groups come from the
entry's samples, the boundaries of its `axes`, the paths through the model's code and graph, and a
search for branches on values. Each is worked out when it is first asked for.
"""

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

_MOST_TOKENS_ALONE = 4  # In `token_cases`.
_MOST_GAPS_REPORTED = 3
_SAMPLES_AT_SMOKE_DEPTH = 9  # The typical one, and a batch of eight.


class Plan:
    """The cases that one model is tried on.

    Tests get it from the fixture `qualify_plan`. Its public members are `cases`, `token_cases` and
    `sweep`.

    Args:
        reference: The PyTorch model.
        candidate: The ONNX file. Without it, the plan is the one that a healthy export will most
            likely get.
    """

    def __init__(self, reference: Reference, candidate: Candidate | None = None) -> None:
        self._reference = reference
        self._candidate = candidate
        self._run = reference.run
        self._policy = candidate.policy if candidate else reference.entry.policy
        self._group_by_case: dict[str, str] = {}

    def cases(self, *groups: str) -> list[Case]:
        """List the cases of some groups.

        Args:
            *groups: Names of groups, such as "samples", "ragged" or "regimes". The manual's page
                on checks has them all.

        Returns:
            Their cases, in the order of the groups. A model may have none in a group.

        Raises:
            ValueError: If there is no group of such a name.
        """
        return [case for group in groups for case in self.group(group)]

    def token_cases(self, tokens: list[int]) -> list[Case]:
        """Make cases whose rows hold particular tokens.

        Args:
            tokens: Ids in the model's vocabulary.

        Returns:
            Cases for each of the first four tokens alone, where a change shows best, and then
            cases for all of them together.
        """
        space = self._reference.space
        cases: list[Case] = []
        for token in tokens[:_MOST_TOKENS_ALONE]:
            cases += boundaries.token_cases(space, [token])
        cases += boundaries.token_cases(space, tokens)
        return self.named("tokens", cases)

    def sweep(self, fails: Callable[[Case], bool]) -> Case | None:
        """Let Hypothesis draw cases within `axes`, and shrink one that fails.

        Args:
            fails: Takes a case, and returns whether it fails.

        Returns:
            The smallest failing case that was found, or None if none fails.
        """

        def name_and_try(case: Case) -> bool:
            self.named("sweep", [case])
            return fails(case)

        space = self._reference.space
        return sweep.find_failure(space, self._run.depth, self._run.seed, name_and_try)

    def standard_cases(self) -> list[Case]:
        """Return the cases that a healthy file is run on, about in the order of the tests."""
        swept = sweep.drawn(self._reference.space, self._run.depth, self._run.seed)
        groups = (*self._given_groups.values(), *self._generated_groups.values(), swept)
        return [case for group in groups for case in group]

    def group(self, name: str) -> list[Case]:
        """Return the cases of one group. Raise `ValueError` if there is no such group."""
        if name == "small":
            return [self.group("ragged")[0], self.group("few-short")[0]]
        if name == "branches":
            return self.named(name, self._branches.cases)
        if name in self._given_groups:
            return self.named(name, self._given_groups[name])
        if name in self._generated_groups:
            return self.named(name, self._generated_groups[name])
        known = [*self._given_groups, *self._generated_groups, "small", "branches"]
        raise ValueError(f"no group {name!r}. {suggest(name, known)}")

    def named(self, group: str, cases: list[Case]) -> list[Case]:
        """Note `group` as the group of each case that has none yet, and return the cases."""
        for case in cases:
            self._group_by_case.setdefault(case_id(case), group)
        return cases

    def group_of(self, case: Case) -> str:
        """Return the first group that gave out this case. A user's own is in "regressions"."""
        return self._group_by_case.get(case_id(case), "regressions")

    def samples_of(self, case: Case) -> list[Sample]:
        """Return the samples in a case of the group "samples", and nothing for any other case."""
        if len(case.inputs) == 0:
            return []
        return self._samples_by_case.get(case_id(case), [])

    def turned_by(self, case: Case) -> list[str]:
        """Return the branches, by file and line, that this case turns and the search could not.

        Only a sample, a user's own case or a randomly drawn one is looked at.
        """
        is_planned = case.shape and self.group_of(case) not in ("regressions", DRAWN)
        if is_planned or not self._branches.one_way:
            return []
        return branch_search.turned_by(self._reference.runs, case, self._branches.one_way)

    @computed_once
    def sample_batches(self) -> list[tuple[Case, list[Sample]]]:
        """Each case of samples, with those samples: the first alone, then the rest in batches."""
        batch_size = self._reference.samples_in_a_batch
        samples = list(self._reference.samples.used)
        if self._run.depth == "smoke":
            samples = samples[:_SAMPLES_AT_SMOKE_DEPTH]
        if not samples:
            return []
        first, *rest = samples
        # Samples of like length need little padding. But a quantised file is judged on these
        # batches, so there they keep their heavy padding.
        if not self._policy.trusts_samples_only:
            rest.sort(key=text_length)
        batches = [[first]]
        batches += [rest[start : start + batch_size] for start in range(0, len(rest), batch_size)]
        return [(Case(inputs=[sample.value for sample in batch]), batch) for batch in batches]

    @computed_once
    def _samples_by_case(self) -> dict[str, list[Sample]]:
        return {case_id(case): samples for case, samples in self.sample_batches}

    @computed_once
    def _branches(self) -> branch_search.Branches:
        """The result of the search for branches on values. Those never turned are recorded."""
        if self._run.depth == "smoke":
            return branch_search.Branches()
        branches = branch_search.search(self._reference)
        for place in branches.one_way:
            self._run.send(OneWayBranch(place))
        return branches

    @computed_once
    def _given_groups(self) -> dict[str, list[Case]]:
        """The groups that the user supplies: the samples, and the case that `--case` names."""
        saved = [self._run.saved_case] if self._run.saved_case else []
        return {"samples": [case for case, _ in self.sample_batches], "saved": saved}

    @computed_once
    def _generated_groups(self) -> dict[str, list[Case]]:
        """The groups that follow from `axes` and from the paths through the model."""
        space = self._reference.space
        regimes = self._regimes()
        # When every path is known, a costly guess at a special size adds nothing.
        lean = self._run.depth == "standard" and not regimes.gaps
        groups = boundaries.plan(space, self._run.depth, self._policy.exact, lean)
        groups["regimes"] = self._cases_for_regimes(regimes)
        groups["device-only"] = []
        if lean and self._reference.facts.rows_independent:
            # More rows in the same regime show nothing new here, but they can on a GPU.
            corners = groups["many-long"]
            most_tokens = 2 * space.allowance
            with_fewer_rows = [
                space.ragged(space.within(dict(case.shape), most_tokens)) for case in corners
            ]
            groups["many-long"] = with_fewer_rows
            groups["device-only"] = [case for case in corners if case not in with_fewer_rows]
        return groups

    def _cases_for_regimes(self, regimes: Regimes) -> list[Case]:
        """Return cases on each known path, and more shapes if there are gaps in what is known."""
        space = self._reference.space
        cases = list(regime_cases(space, regimes, self._reference.facts.has_mask, self._affordable))
        if regimes.gaps and not space.is_loop:
            cases += every_size(space)
        largest = space.nearest(space.largest)
        if space.over_budget(largest):
            # Where every path is known and run, the largest shape can show nothing more.
            if regimes.gaps and self._is_cheap(largest):
                cases.append(space.ragged(largest))
            elif self._candidate:
                self._run.caveat("corners", boundaries.about_largest_corner(space))
        return cases

    def _regimes(self) -> Regimes:
        """Return and record the regimes: the sets of shapes that share a path through the model."""
        if self._run.depth == "smoke":
            return Regimes()
        if self._reference.facts.space.is_loop:  # The sign-off's `basis` says so.
            return Regimes(gaps=["the code of a loop is not read"])
        if self._candidate is None:
            return Regimes(gaps=list(analysis.torch_side(self._reference).gaps))
        regimes = analysis.regimes(self._reference, self._candidate)
        self._run.send(regimes)
        for gap in regimes.gaps[:_MOST_GAPS_REPORTED]:
            text = f"Not every path through the model is known, so more shapes were tried: {gap}."
            self._run.caveat("paths-unread", text)
        for regime in regimes.regimes:
            self._require_path(regime.cheapest)
        return regimes

    def _require_path(self, shape: Shape) -> None:
        """Record that the verdict needs a case on this shape's path, unless the entry waives it."""
        start = describe_shape(shape)
        if any(fnmatchcase(start, pattern) for pattern in self._reference.entry.waived_paths):
            text = f"The path through the model that starts at {start} did not have to be run."
            self._run.send(Caveat("waived-path", text, urgent=True))
        else:
            self._run.send(RequiredPath(shape, too_large=not self._affordable(shape)))

    def _affordable(self, shape: Shape) -> bool:
        """Whether the host can be asked to run a case of this shape."""
        space = self._reference.space
        within_budget = not space.over_budget(shape) or space.tokens(shape) <= _MOST_TOKENS
        return within_budget or self._is_cheap(shape)

    def _is_cheap(self, shape: Shape) -> bool:
        """Whether the model's own work and memory at this shape are modest, whatever its tokens."""
        if self._candidate is None or self._reference.space.work(shape) > _MOST_WORK:
            return False
        parts = self._candidate.parts.values()
        footprints = (part.findings.footprint(part.dims_at(shape)) for part in parts)
        return all(footprint.activation_bytes <= _MOST_BYTES for footprint in footprints)


def text_length(sample: Sample) -> int:
    """Return a rough length by which to sort samples: their letters, or their arrays' elements.

    It is 0 for a sample that is a file.
    """
    value = sample.value
    if isinstance(value, dict) and all(isinstance(part, np.ndarray) for part in value.values()):
        return sum(array.size for array in value.values())
    return len(str(value)) if isinstance(value, str | list | tuple | dict) else 0
