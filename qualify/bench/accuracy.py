"""What each side decides for each sample, and how often that is its label."""

from qualify.bench.bench import Bench
from qualify.bench.exhibits import caption
from qualify.bench.labels import Classes, only_names_folders
from qualify.cases.case import Case, case_id
from qualify.errors import Unjudged, assert_that
from qualify.evidence import Accuracy, Answer, Answers, Caveat

_LETTERS = 100
_LEAST_LABELS = 20


def is_right(decision: str, label: str | None) -> bool:
    return decision.casefold() == str(label).casefold()


class Marking:
    def __init__(self, bench: Bench) -> None:
        self._bench, facts = bench, bench.reference.facts
        name, rule = next(iter(bench.rules.items()))
        self._spells, self._labels = rule.decider.spells_text, facts.labels
        single = self._spells or (rule.decider.picks_class and len(facts.outputs[name].axes) == 2)
        if self._spells and only_names_folders(
            heard
            for case, samples in bench.plan.sample_batches
            for heard in zip(samples, bench.answers[case_id(case)][0])
        ):
            single = False
        names = facts.labels if single and not self._spells else ()
        classes = Classes(bench.entry, names, (s.label for s in bench.reference.samples.used))
        if classes.caveat:
            bench.run.send(Caveat(classes.caveat, urgent=True))
        meaning = str if self._spells else classes.meaning
        numbers = {label: at for at, label in enumerate(facts.labels)}
        answers = [
            Answer(
                case_id(Case(inputs=[sample.value])),
                caption(sample.value)[:_LETTERS],
                meaning(sample.label) if single and sample.label is not None else None,
                ours,
                theirs,
                numbers.get(theirs),
                not self._spells and classes.is_number(sample.label or ""),
            )
            for case, samples in bench.plan.sample_batches
            for sample, ours, theirs in zip(samples, *bench.answers[case_id(case)])
            if ours is not None and theirs is not None
        ]
        bench.run.send(Answers(answers))
        self._labelled = [answer for answer in answers if answer.label is not None]
        self._given = any(sample.label is not None for sample in bench.reference.samples.used)
        self._strangers = (
            sorted({str(a.label) for a in self._labelled} - {*self._labels}) if names else []
        )
        if self._given and not single:
            why = "they name folders" if self._spells else "this task picks no single class"
            bench.run.caveat(f"The samples' labels were not used: {why}.")
        if self._strangers:
            listed = ", ".join(self._strangers[:5])
            bench.run.caveat(f"Labels that the model lacks count as wrong: {listed}.")
        self._bare = len(answers) - len(self._labelled)
        if self._labelled and self._bare:
            text = f"Only {len(self._labelled)} of {len(answers)} samples have a label."
            bench.run.send(Caveat(text, urgent=True))
        if self._labelled:
            bench.run.send(self._accuracy())

    def _accuracy(self) -> Accuracy:
        rows = self._labelled
        ours = sum(is_right(row.pytorch, row.label) for row in rows)
        theirs = sum(is_right(row.onnx, row.label) for row in rows)
        return Accuracy(ours / len(rows), theirs / len(rows), len(rows))

    def labelled(self, key: str) -> list[Answer]:
        """The samples that an entry's key is judged on."""
        title = f"{self._bench.entry.where(key)} cannot be judged"
        if self._given and not self._labelled:
            raise Unjudged(title, ["Accuracy needs one class or one transcript for each sample."])
        if not self._labelled:
            raise Unjudged(title, ["No sample has a label. Give `samples` that have labels."])
        if len(self._labelled) < min(_LEAST_LABELS, self._bare):
            few = f"{self._bare} samples have no label, and only {len(self._labelled)} have one."
            raise Unjudged(title, [few])
        if all(row.label in self._strangers for row in self._labelled):
            ours, theirs = (", ".join(names[:6]) for names in (self._labels, self._strangers))
            advice = "Use the model's names or their numbers, or set id2label in its config.json."
            raise Unjudged(title, [f"The labels are {theirs}; the model's are {ours}.", advice])
        return self._labelled

    def assert_accuracy(self, least: float) -> None:
        rows, found = self.labelled("min_accuracy"), self._accuracy()
        wrong = [row for row in rows if not is_right(row.onnx, row.label)]
        blame = "the model itself falls short" if found.pytorch < least else "the export loses it"
        assert_that(
            found.onnx >= least - 1e-12,
            f"Accuracy is {found.onnx:.1%} on {len(rows)} samples; `min_accuracy` is {least:.1%}",
            f"PyTorch's is {found.pytorch:.1%}, so {blame}.",
            *(f"{row.sample!r} is {row.label}, and the file says {row.onnx}" for row in wrong[:5]),
        )
