"""One way of running the ONNX file, with the rules and limits that such a run is held to."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from qualify.candidate.kept_results import Sessions
from qualify.candidate.profiles import WithinProfile
from qualify.candidate.variant import GraphVariant
from qualify.cases.batches import Batch
from qualify.portable.arrays import Arrays
from qualify.portable.judge.limit import Limit, Noise, UsualError, limit_for
from qualify.portable.judge.rule import Rule
from qualify.portable.runners.build import Profile
from qualify.portable.runners.runner import Runner, Runners
from qualify.portable.runners.script import MODEL, Called, Script
from qualify.run import computed_once


@dataclass
class Evaluator:
    """Runs one variant of the graph: the file as it is, or an INT8 file without its Q/DQ pairs."""

    variant: GraphVariant
    script: Script  # Which file to call with which tensors, at each step if there is a loop.
    rules: dict[str, Rule]  # By output.
    # The error on the samples, for each output whose rounding cannot be taken out of the graph.
    on_samples: dict[str, UsualError]

    def limit(
        self,
        name: str,
        unusual: bool = False,
        by_rate: bool = False,
        sample: bool = True,
        noise: Noise | None = None,
    ) -> Limit:
        """Return the limit for output `name` on one case. `limit_for` explains the options."""
        rule = self.rules[name]
        on_samples = self.on_samples.get(name)
        return limit_for(
            rule.policy, rule.sizes.typical, noise, on_samples, unusual, by_rate, sample
        )

    def with_errors(self, on_samples: dict[str, UsualError]) -> "Evaluator":
        """Return a copy whose limits follow from these errors on the samples."""
        updated = replace(self, on_samples=on_samples)
        rules = {
            name: replace(rule, limit=updated.limit(name)) for name, rule in self.rules.items()
        }
        return replace(updated, rules=rules)

    def outputs(
        self,
        batch: Batch,
        sessions: Sessions | None = None,
        profiles: dict[str, Profile] | None = None,
    ) -> Arrays:
        """Return the file's outputs for a batch, by the task's names.

        `sessions` take the place of the variant's own. If `profiles` are given, each call of a
        loop must keep within the shapes of its part's profile.
        """
        sessions = sessions or self.variant.runners
        inputs = batch.inputs | batch.implied
        if not self.script.loops:
            return self.script.run(sessions, inputs)
        runners: Runners = sessions
        if profiles:
            runners = {
                part: WithinProfile(runner, profiles[part]) for part, runner in sessions.items()
            }
        key = [sessions.purpose, repr(self.script), profiles, inputs]
        return self.variant.kept.arrays(key, lambda: self.script.run(runners, inputs))

    def calls(self, batch: Batch, changed: Runners | None = None) -> Iterator[Called]:
        """Yield each call of the file as it is made. `changed` replaces some parts' runners."""
        runners = {**self.variant.runners, **(changed or {})}
        return self.script.calls(runners, batch.inputs | batch.implied)

    def outputs_and_picks(self, batch: Batch) -> tuple[Arrays, Arrays]:
        """Return the outputs of a file with no loop, and the indices that TopK and ArgMax chose."""
        runner, pick_names = self._runner_with_picks
        (called,) = self.calls(batch, {MODEL: runner})
        return called.outputs, {name: called.fetched[name] for name in pick_names}

    @computed_once
    def _runner_with_picks(self) -> tuple[Runner, list[str]]:
        """A runner for a copy of the graph that outputs its picks too, and those outputs' names."""
        from qualify.graph.taps import tap_picks

        model, _ = self.variant.graph(MODEL)
        names = tap_picks(model)
        return self.variant.open_copy(model), names
