"""One way of running the file, with the rules and limits that such a run is held to."""

from dataclasses import dataclass, replace

from qualify.candidate.form import Form
from qualify.cases.batches import Batch
from qualify.portable.arrays import Arrays
from qualify.portable.judge.limit import Limit, Noise, SampleError, limit_for
from qualify.portable.judge.rule import Rule
from qualify.portable.runners.runner import Binding, Runner
from qualify.run import step


@dataclass
class Question:
    form: Form
    binding: Binding
    rules: dict[str, Rule]
    on_samples: dict[str, SampleError]  # For the outputs whose rounding cannot be taken out.

    def limit(
        self, name: str, unusual: bool = False, by_rate: bool = False, noise: Noise | None = None
    ) -> Limit:
        rule, on_samples = self.rules[name], self.on_samples.get(name)
        return limit_for(rule.policy, rule.sizes.typical, noise, on_samples, unusual, by_rate)

    def with_errors(self, on_samples: dict[str, SampleError]) -> "Question":
        known = replace(self, on_samples=on_samples)
        rules = {name: replace(rule, limit=known.limit(name)) for name, rule in self.rules.items()}
        return replace(known, rules=rules)

    def outputs(self, batch: Batch, runner: Runner | None = None) -> Arrays:
        """The file's outputs, by the task's names."""
        return self.binding.run(runner or self.form.runner, batch.inputs | batch.implied)

    def outputs_and_picks(self, batch: Batch) -> tuple[Arrays, Arrays]:
        """The same, and the indices that TopK and ArgMax picked on the way."""
        runner, names = self._tapped
        fetched = runner.run(self.binding.feed(batch.inputs | batch.implied))
        outputs = {ours: fetched[theirs] for ours, theirs in self.binding.outputs.items()}
        return outputs, {name: fetched[name] for name in names}

    @step
    def _tapped(self) -> tuple[Runner, list[str]]:
        from qualify.graph.taps import tap_picks

        model, _ = self.form.graph()
        names = tap_picks(model)
        return self.form.open_copy(model), names
