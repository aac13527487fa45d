"""One way of running the file, with the rules and limits that such a run is held to."""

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
    variant: GraphVariant
    script: Script
    rules: dict[str, Rule]
    on_samples: dict[str, UsualError]  # For the outputs whose rounding cannot be taken out.

    def limit(
        self,
        name: str,
        unusual: bool = False,
        by_rate: bool = False,
        sample: bool = True,
        noise: Noise | None = None,
    ) -> Limit:
        rule, on_samples = self.rules[name], self.on_samples.get(name)
        typical = rule.sizes.typical
        return limit_for(rule.policy, typical, noise, on_samples, unusual, by_rate, sample)

    def with_errors(self, on_samples: dict[str, UsualError]) -> "Evaluator":
        known = replace(self, on_samples=on_samples)
        rules = {name: replace(rule, limit=known.limit(name)) for name, rule in self.rules.items()}
        return replace(known, rules=rules)

    def outputs(
        self,
        batch: Batch,
        sessions: Sessions | None = None,
        profiles: dict[str, Profile] | None = None,
    ) -> Arrays:
        """The file's outputs, by the task's names. No call may leave its part's `profiles`."""
        sessions, inputs = sessions or self.variant.runners, batch.inputs | batch.implied
        if not self.script.loops:
            return self.script.run(sessions, inputs)
        runners: Runners = sessions
        if profiles:
            runners = {part: WithinProfile(own, profiles[part]) for part, own in sessions.items()}
        key = [sessions.purpose, repr(self.script), profiles, inputs]
        return self.variant.kept.arrays(key, lambda: self.script.run(runners, inputs))

    def calls(self, batch: Batch, changed: Runners | None = None) -> Iterator[Called]:
        """Each call, with these runners in place of the form's own."""
        runners = {**self.variant.runners, **(changed or {})}
        return self.script.calls(runners, batch.inputs | batch.implied)

    def outputs_and_picks(self, batch: Batch) -> tuple[Arrays, Arrays]:
        """Of a single call: the outputs, and the indices that TopK and ArgMax picked on the way."""
        runner, names = self._tapped
        (called,) = self.calls(batch, {MODEL: runner})
        return called.outputs, {name: called.fetched[name] for name in names}

    @computed_once
    def _tapped(self) -> tuple[Runner, list[str]]:
        from qualify.graph.taps import tap_picks

        model, _ = self.variant.graph(MODEL)
        names = tap_picks(model)
        return self.variant.open_copy(model), names
