"""Marks each side's answers against the labels, and holds the file to the entry's gates."""

from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any, NamedTuple

from qualify.cache.digest import digest
from qualify.cases.case import case_id, sample_id
from qualify.comparison import answering
from qualify.comparison.answering import SampleAnswer
from qualify.comparison.figures import ScoredSample, figure_of, worst_first
from qualify.comparison.labels_read import shown_labels
from qualify.comparison.recorder import Recorder
from qualify.comparison.shown_rows import caption
from qualify.config.samples import Sample, every_sample
from qualify.errors import Unjudged, assert_that
from qualify.evidence import Answer, Answers, Caveat, Figure, Figures, LabelsRead, Record
from qualify.metrics import built_in
from qualify.metrics._metric import Metric, heading, shown
from qualify.metrics._own import own_metric
from qualify.metrics._texts import normalised
from qualify.portable.judge.constants import LEAST_LABELS
from qualify.reference.classes import Classes, only_names_folders
from qualify.reference.loading import task_class
from qualify.reference.samples import each_row
from qualify.run import computed_once

_LETTERS = 100
OWN = "own"


class _Row(NamedTuple):
    id: str
    sample: Sample
    pytorch: SampleAnswer
    onnx: SampleAnswer
    saved: bool  # It is among those that `limit` takes, so the bundle holds its content.

    @property
    def caption(self) -> str:
        return caption(self.sample.value)[:_LETTERS] if self.saved else self.sample.place

    def marked(self, metric: Metric, label: Any) -> ScoredSample:
        marks = (metric.score_sample(label, side.answer) for side in (self.pytorch, self.onnx))
        return ScoredSample(
            self.id, digest(repr(label))[:8], self.sample.place, self.caption, *marks
        )


class Scoring:
    """It starts from the samples that were compared in depth. A gate brings in all the others."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._comparator = recorder, recorder.comparator
        self._entry, self._names = self._comparator.entry, self._comparator.reference.facts.labels
        self._kind = answering.kind_of(self._comparator)
        self._rows = [
            _Row(sample_id(sample.value), sample, ours, theirs, True)
            for case, samples in self._comparator.plan.sample_batches
            for sample, ours, theirs in zip(samples, *recorder.answers[case_id(case)])
        ]
        heard = ((row.sample, row.pytorch.words) for row in self._rows)
        self._only_folders = self._kind.is_text and only_names_folders(heard)
        self._mark(self._every_row if self._entry.gates or self._entry.baseline else self._rows)

    @computed_once
    def _every_row(self) -> list[_Row]:
        """Calibration's too, so that every precision is scored on the same rows."""
        entry, known = self._entry, {row.id: row for row in self._rows}
        if self._only_folders or not (entry.samples and (self._kind.name or entry.metric)):
            return self._rows
        distinct: dict[tuple[str, str], Sample] = {}
        samples = every_sample(entry, task_class(entry).sample_form)
        for sample in each_row(samples, self._comparator.reference.model):
            distinct.setdefault((sample_id(sample.value), sample.labelled_as), sample)
        rows = [known[key[0]]._replace(sample=s) for key, s in distinct.items() if key[0] in known]
        keys = sorted(
            k for k, s in distinct.items() if k[0] not in known and self._kind.has_label(s)
        )
        more = answering.answers_of_both_sides(self._comparator, [distinct[key] for key in keys])
        return rows + [_Row(key[0], distinct[key], *both, False) for key, both in zip(keys, more)]

    @computed_once
    def _normaliser(self) -> dict[str, Any] | None:
        reference = self._comparator.reference
        if not (reference.facts.decoding and reference.samples.has_labels):
            return None
        return reference.memo.value(
            "normaliser", dict[str, Any], lambda: reference.model.task.transcript_normaliser() or {}
        )

    @computed_once
    def metrics(self) -> dict[str, Metric]:
        """Those that fit the model's answers, the gated ones first."""
        entry, gates = self._entry, self._entry.gates
        is_yolo = getattr(next(iter(self._comparator.rules.values())).decider, "is_yolo", False)
        found = {
            name: normalised(metric, self._normaliser)
            for name, metric in built_in().items()
            if self._kind.name in metric.kinds and metric.is_for_yolo == is_yolo
            if not metric.library or find_spec(metric.library)
        }
        if entry.metric:
            key = "max_metric" if "max_metric" in gates else "min_metric"
            found[OWN] = own_metric(entry.metric, key, entry.file.parent)
        usual = ("wer", OWN)  # For a transcript, exact matches say little.
        order = sorted(found, key=lambda name: (found[name].key not in gates, name not in usual))
        return {name: found[name] for name in order}

    def _mark(self, rows: list[_Row]) -> None:
        self._marked, rows = rows, sorted(rows, key=lambda row: (row.id, row.sample.labelled_as))
        names = self._names if self._kind.is_one_class else []
        classes = Classes(self._entry, names, (row.sample.label for row in rows))
        self._given = any(row.sample.labelled_as for row in rows)
        answers = [self._answer(row, classes) for row in rows]
        self.labelled = [answer for answer in answers if answer and answer.label is not None]
        self._strangers = sorted({str(a.label) for a in self.labelled if names} - {*names})
        marked = self._with_labels(rows, answers)
        self._bare = len(rows) - len(marked)
        if marked and self.metrics:
            self._tell_what_was_read(marked)
        self.marks = {
            name: [row.marked(metric, label) for row, label in marked]
            for name, metric in (self.metrics if marked else {}).items()
        }
        self._figures = {
            name: figure_of(name, self.metrics[name], own, self._names, self._entry.gates)
            for name, own in self.marks.items()
        }
        stored = {n: {m.id: [m.label, m.onnx] for m in own} for n, own in self.marks.items()}
        saved = {row.id: label for row, label in marked if row.saved}
        kept = Answers([*filter(None, answers)], stored, saved, self._normaliser)
        self._recorder.send([kept, *self._records(classes)])

    def _tell_what_was_read(self, marked: list[tuple[_Row, Any]]) -> None:
        line = self._kind.summary([label for _, label in marked], self._names)
        self._comparator.reference.run.progress(f"labels: {line}")
        saved = [(row.sample, label) for row, label in marked if row.saved]
        self._recorder.send([LabelsRead(line, shown_labels(self._kind, saved))])

    def _with_labels(
        self, rows: list[_Row], answers: list[Answer | None]
    ) -> list[tuple[_Row, Any]]:
        labels, self._misfit = [answer and answer.label for answer in answers], None
        if not (self._kind.is_one_class or self._kind.is_text):
            try:
                labels = self._fitted(rows)
            except Unjudged as misfit:  # It stops the run only if a gate needs the labels.
                labels, self._misfit = [], misfit
        return [(row, label) for row, label in zip(rows, labels) if label is not None]

    def _fitted(self, rows: list[_Row]) -> list[Any]:
        checkpoint, samples = (
            self._comparator.reference.model.checkpoint,
            [row.sample for row in rows],
        )
        reader = self._kind(self._entry, checkpoint, self._names, samples)
        found = [None if row.onnx.answer is None else reader.label_of(row.sample) for row in rows]
        for row, label in zip(rows, found):
            if label is not None:
                reader.require_fit(row.sample, label, row.onnx.answer)
        return found

    def _answer(self, row: _Row, classes: Classes) -> Answer | None:
        ours, theirs, label = row.pytorch.words, row.onnx.words, row.sample.label
        if ours is None or theirs is None:
            return None
        is_class = self._kind.is_one_class
        if label and is_class:
            label = classes.meaning(label)
        elif not self._kind.is_text or self._only_folders or not self._given:
            label = None
        number = self._names.index(theirs) if theirs in self._names else None
        by_number = is_class and classes.is_number(row.sample.label or "")
        return Answer(row.id, row.caption, label, ours, theirs, number, by_number, row.sample.place)

    def _records(self, classes: Classes) -> Iterator[Record]:
        if classes.caveat:
            yield Caveat("labels", classes.caveat, urgent=True)
        if self._given and not self._figures:
            why = "they name folders" if self._only_folders else "no metric takes such labels"
            why = self._misfit.title if self._misfit else why
            yield Caveat("labels", f"The samples' labels were not used: {why.rstrip('.')}.")
        if self._strangers:
            lacked = ", ".join(self._strangers[:5])
            yield Caveat("labels", f"Labels that the model lacks count as wrong: {lacked}.")
        if self._figures:
            yield Figures(list(self._figures.values()))
        if self._figures and self._bare:
            count = len(self._marked)
            text = f"Only {count - self._bare} of {count} samples have a label."
            yield Caveat("labels", text, urgent=True)

    def figure(self, key: str, name: str = "") -> Figure:
        """That of the metric which an entry's key is judged on."""
        if self._marked is not self._every_row:
            self._mark(self._every_row)
        title = f"{self._entry.where(key)} cannot be judged"
        name = name or next((name for name, own in self.metrics.items() if own.key == key), "")
        if self._misfit:
            raise self._misfit
        if self._given and name not in self._figures:
            keys = " or ".join(dict.fromkeys(f"`{own.key}`" for own in self.metrics.values()))
            advice = (
                f"This model's answers take {keys}." if keys else "Write a `metric` of your own."
            )
            raise Unjudged(title, ["It does not fit these labels and answers.", advice])
        if name not in self._figures:
            raise Unjudged(title, ["No sample has a label. Give `samples` that have labels."])
        found = self._figures[name]
        if found.labelled < min(LEAST_LABELS, self._bare):
            few = f"{self._bare} samples have no label, and only {found.labelled} have one."
            raise Unjudged(title, [few])
        if self._strangers and all(row.label in self._strangers for row in self.labelled):
            ours, theirs = (", ".join(names[:6]) for names in (self._names, self._strangers))
            advice = "Use the model's names or their numbers, or set id2label in its config.json."
            raise Unjudged(title, [f"The labels are {theirs}; the model's are {ours}.", advice])
        return found

    def assert_meets(self, key: str, bound: float) -> None:
        found = self.figure(key)
        metric = self.metrics[found.name]
        ours, theirs, mark = (shown(n, metric.is_share) for n in (found.pytorch, found.onnx, bound))

        def meets(value: float) -> bool:
            return metric.sign * (value - bound) >= -1e-12

        blame = "the export loses it" if meets(found.pytorch) else "the model itself falls short"
        title = f"{heading(metric.title)} is {theirs} on {found.labelled} samples"
        if not meets(found.onnx):
            worst = worst_first(metric, self.marks[found.name], self.labelled)
            assert_that(
                False, f"{title}; `{key}` is {mark}", f"PyTorch's is {ours}, so {blame}.", *worst
            )
