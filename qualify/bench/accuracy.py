"""What each side decides for each sample, and how often that is its label."""

from collections.abc import Iterator
from typing import NamedTuple

from qualify.bench.labels import Classes, only_names_folders
from qualify.bench.plan import size_of
from qualify.bench.recorder import Recorder
from qualify.bench.scoring import score
from qualify.bench.shown_rows import caption
from qualify.cache.digest import digest
from qualify.cases.case import case_id, sample_id
from qualify.config.samples import Sample, every_sample
from qualify.errors import Unjudged, assert_that
from qualify.evidence import Accuracy, Answer, Answers, Caveat, Record
from qualify.portable.judge.constants import LEAST_LABELS
from qualify.reference.loading import task_class
from qualify.run import step

_LETTERS = 100


def is_right(decision: str, label: str | None) -> bool:
    return decision.casefold() == str(label).casefold()


class _Row(NamedTuple):
    id: str
    sample: Sample
    pytorch: str | None
    onnx: str | None
    saved: bool  # It is among those that `limit` takes, so the bundle holds its content.


class Marking:
    """It starts from the samples that were compared in depth. A gate brings in all the others."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._bench = recorder, recorder.bench
        self._entry, facts = self._bench.entry, self._bench.reference.facts
        name, rule = next(iter(self._bench.rules.items()))
        self._spells, self._labels = rule.decider.spells_text, facts.labels
        self._rows = [
            _Row(sample_id(sample.value), sample, ours, theirs, True)
            for case, samples in self._bench.plan.sample_batches
            for sample, ours, theirs in zip(samples, *recorder.answers[case_id(case)])
        ]
        self._single = rule.decider.picks_class and len(facts.outputs[name].axes) == 2
        if self._spells:
            self._single = not only_names_folders((row.sample, row.pytorch) for row in self._rows)
        gated = self._entry.min_accuracy is not None or self._entry.baseline
        self._mark(self._every_row if gated else self._rows)

    @step
    def _every_row(self) -> list[_Row]:
        """Calibration's too, so that every precision is scored on the same rows."""
        entry, known = self._entry, {row.id: row for row in self._rows}
        if not (self._single and entry.samples):
            return self._rows
        distinct: dict[tuple[str, str | None], Sample] = {}
        for sample in every_sample(entry, task_class(entry).sample_form):
            distinct.setdefault((sample_id(sample.value), sample.label), sample)
        rows = [known[key[0]]._replace(sample=s) for key, s in distinct.items() if key[0] in known]
        more = [(name, s) for (name, label), s in distinct.items() if label and name not in known]
        more.sort(key=lambda pair: (size_of(pair[1]), pair[0], pair[1].label))
        words = score(self._bench, [sample for _, sample in more])
        return rows + [_Row(*pair, ours, theirs, False) for pair, ours, theirs in zip(more, *words)]

    def _mark(self, rows: list[_Row]) -> None:
        names = self._labels if self._single and not self._spells else []
        classes = Classes(self._entry, names, (row.sample.label for row in rows))
        numbers = {label: at for at, label in enumerate(self._labels)}

        def meaning(label: str | None) -> str | None:
            if label is None or not self._single:
                return None
            return label if self._spells else classes.meaning(label)

        answers = [
            Answer(
                name,
                caption(sample.value)[:_LETTERS] if saved else sample.place,
                meaning(sample.label),
                ours,
                theirs,
                numbers.get(theirs),
                not self._spells and classes.is_number(sample.label or ""),
                sample.place,
            )
            for name, sample, ours, theirs, saved in sorted(rows, key=lambda row: row.id)
            if ours is not None and theirs is not None
        ]
        self._marked, self._given = rows, any(row.sample.label is not None for row in rows)
        self._labelled = [answer for answer in answers if answer.label is not None]
        self._bare = len(answers) - len(self._labelled)
        self._strangers = sorted({str(a.label) for a in self._labelled if names} - {*self._labels})
        self._recorder.send([Answers(answers), *self._records(classes.caveat)])

    def _records(self, about_classes: str) -> Iterator[Record]:
        if about_classes:
            yield Caveat(about_classes, urgent=True)
        if self._given and not self._single:
            why = "they name folders" if self._spells else "this task picks no single class"
            yield Caveat(f"The samples' labels were not used: {why}.")
        if self._strangers:
            yield Caveat(
                f"Labels that the model lacks count as wrong: {', '.join(self._strangers[:5])}."
            )
        if count := len(self._labelled):
            yield self._accuracy()
        if count and self._bare:
            yield Caveat(f"Only {count} of {count + self._bare} samples have a label.", urgent=True)

    def _accuracy(self) -> Accuracy:
        rows = self._labelled
        ours = sum(is_right(row.pytorch, row.label) for row in rows)
        theirs = sum(is_right(row.onnx, row.label) for row in rows)
        which = digest([row.id for row in rows])[:16]
        return Accuracy(ours / len(rows), theirs / len(rows), len(rows), which)

    def labelled(self, key: str) -> list[Answer]:
        """The samples that an entry's key is judged on."""
        if self._marked is not self._every_row:
            self._mark(self._every_row)
        title = f"{self._entry.where(key)} cannot be judged"
        if self._given and not self._labelled:
            raise Unjudged(title, ["Accuracy needs one class or one transcript for each sample."])
        if not self._labelled:
            raise Unjudged(title, ["No sample has a label. Give `samples` that have labels."])
        if len(self._labelled) < min(LEAST_LABELS, self._bare):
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
            *map(mistake, wrong[:5]),
        )


def mistake(row: Answer) -> str:
    """For a log, which must not hold a sample's content. A transcript is content too."""
    if row.onnx_class is None:
        return f"{row.place}: the file gets it wrong"
    return f"{row.place} is {row.label}, and the file says {row.onnx}"
