"""Scores each side's answers against the samples' labels, and holds the file to the entry's gates.

A gate is a key that bounds a metric, such as `min_accuracy`. A metric gives each sample a *score*,
and turns all the scores into one *figure*. PyTorch is scored too, so that a failure can say
whether the export or the model is to blame.
"""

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
from qualify.errors import Failure, Unjudged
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

_OWN_METRIC = "own"  # The name under which the user's `metric` is stored.
_CAPTION_LETTERS = 100
_LABEL_HASH_LETTERS = 8
_MOST_LABELS_IN_CAVEAT = 5
_MOST_LABELS_IN_ERROR = 6
_ROUNDING = 1e-12  # So that a figure of exactly the bound passes.


class _Row(NamedTuple):
    """One sample, with both sides' answers."""

    id: str
    sample: Sample
    pytorch: SampleAnswer
    onnx: SampleAnswer
    saved: bool  # It is within the entry's `samples.limit`, so the bundle may hold its content.

    @property
    def caption(self) -> str:
        """The start of the sample's text or, if the bundle may not hold that, its file and row."""
        return caption(self.sample.value)[:_CAPTION_LETTERS] if self.saved else self.sample.place

    def scored(self, metric: Metric, label: Any) -> ScoredSample:
        return ScoredSample(
            self.id,
            digest(repr(label))[:_LABEL_HASH_LETTERS],
            self.sample.place,
            self.caption,
            pytorch=metric.score_sample(label, self.pytorch.answer),
            onnx=metric.score_sample(label, self.onnx.answer),
        )


class Scoring:
    """Scores one model's samples by every metric that fits it, and records the figures.

    It starts from the samples whose outputs the recorder has compared. A gate or a baseline brings
    in all the other labelled ones.

    Attributes:
        labelled: The answers whose label is a class or a text.
        scores: Each labelled sample's scores, by the metric's name.
    """

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._comparator = recorder.comparator
        self._entry = self._comparator.entry
        self._class_names = self._comparator.reference.facts.labels
        self._answer_kind = answering.kind_of(self._comparator)
        self._compared_rows = []
        for case, samples in self._comparator.plan.sample_batches:
            pytorch_answers, onnx_answers = recorder.answers[case_id(case)]
            for sample, pytorch, onnx in zip(samples, pytorch_answers, onnx_answers):
                row = _Row(sample_id(sample.value), sample, pytorch, onnx, saved=True)
                self._compared_rows.append(row)
        transcribed = ((row.sample, row.pytorch.words) for row in self._compared_rows)
        self._labels_are_folders = self._answer_kind.is_text and only_names_folders(transcribed)
        if self._entry.gates or self._entry.baseline:
            self._score(self._every_row)
        else:
            self._score(self._compared_rows)

    @computed_once
    def _every_row(self) -> list[_Row]:
        """The compared rows, and every other labelled sample, which both sides now answer.

        Those that calibrated count too, so that every precision is scored on the same rows.
        """
        entry = self._entry
        can_be_scored = entry.samples and (self._answer_kind.name or entry.metric)
        if self._labels_are_folders or not can_be_scored:
            return self._compared_rows
        distinct: dict[tuple[str, str], Sample] = {}  # By the sample's id and its label.
        samples = every_sample(entry, task_class(entry).sample_form)
        for sample in each_row(samples, self._comparator.reference.model):
            distinct.setdefault((sample_id(sample.value), sample.labelled_as), sample)

        compared_by_id = {row.id: row for row in self._compared_rows}
        rows = []
        unanswered = []
        for (row_id, label), sample in distinct.items():
            if row_id in compared_by_id:
                rows.append(compared_by_id[row_id]._replace(sample=sample))
            elif self._answer_kind.has_label(sample):
                unanswered.append((row_id, label))
        unanswered.sort()
        new_samples = [distinct[key] for key in unanswered]
        new_answers = answering.answers_of_both_sides(self._comparator, new_samples)
        for (row_id, _), sample, (pytorch, onnx) in zip(unanswered, new_samples, new_answers):
            rows.append(_Row(row_id, sample, pytorch, onnx, saved=False))
        return rows

    @computed_once
    def _normaliser(self) -> dict[str, Any] | None:
        """The settings with which a decoder's texts and labels are brought to one spelling."""
        reference = self._comparator.reference
        if not (reference.facts.decoding and reference.samples.has_labels):
            return None
        return reference.memo.value(
            "normaliser", dict[str, Any], lambda: reference.model.task.transcript_normaliser() or {}
        )

    @computed_once
    def metrics(self) -> dict[str, Metric]:
        """The metrics that fit the model's answers, by name, with the gated ones first."""
        entry = self._entry
        gates = entry.gates
        first_rule = next(iter(self._comparator.rules.values()))
        is_yolo = getattr(first_rule.decider, "is_yolo", False)
        metrics = {}
        for name, metric in built_in().items():
            fits = self._answer_kind.name in metric.kinds and metric.is_for_yolo == is_yolo
            if fits and (not metric.library or find_spec(metric.library)):
                metrics[name] = normalised(metric, self._normaliser)
        if entry.metric:
            key = "max_metric" if "max_metric" in gates else "min_metric"
            metrics[_OWN_METRIC] = own_metric(entry.metric, key, entry.file.parent)
        preferred = ("wer", _OWN_METRIC)  # For a transcript, exact matches say little.
        order = sorted(
            metrics, key=lambda name: (metrics[name].key not in gates, name not in preferred)
        )
        return {name: metrics[name] for name in order}

    def _score(self, rows: list[_Row]) -> None:
        """Read these rows' labels, score both sides, and record it all in place of any before."""
        self._scored_rows = rows
        rows = sorted(rows, key=lambda row: (row.id, row.sample.labelled_as))
        names = self._class_names if self._answer_kind.is_one_class else []
        classes = Classes(self._entry, names, (row.sample.label for row in rows))
        self._has_labels = any(row.sample.labelled_as for row in rows)
        answers = [self._answer_of(row, classes) for row in rows]
        self.labelled = [answer for answer in answers if answer and answer.label is not None]
        self._unknown_labels = []  # Those that name none of the model's classes.
        if names:
            labels = {str(answer.label) for answer in self.labelled}
            self._unknown_labels = sorted(labels - set(names))

        with_labels = self._pair_with_labels(rows, answers)
        self._unlabelled_count = len(rows) - len(with_labels)
        metrics = self.metrics if with_labels else {}
        if metrics:
            self._record_labels_read(with_labels)
        self.scores = {
            name: [row.scored(metric, label) for row, label in with_labels]
            for name, metric in metrics.items()
        }
        self._figures = {
            name: figure_of(name, metrics[name], scores, self._class_names, self._entry.gates)
            for name, scores in self.scores.items()
        }
        self._recorder.send([self._answers_record(answers, with_labels), *self._records(classes)])

    def _answer_of(self, row: _Row, classes: Classes) -> Answer | None:
        """Return the record of a row's two decisions, or None if they have no form in words.

        Its label is set only if that is a class or a text.
        """
        pytorch = row.pytorch.words
        onnx = row.onnx.words
        if pytorch is None or onnx is None:
            return None
        label = row.sample.label
        is_class = self._answer_kind.is_one_class
        if label and is_class:
            label = classes.meaning(label)
        elif not self._answer_kind.is_text or self._labels_are_folders or not self._has_labels:
            label = None
        onnx_class = self._class_names.index(onnx) if onnx in self._class_names else None
        label_is_number = is_class and classes.is_number(row.sample.label or "")
        return Answer(
            row.id, row.caption, label, pytorch, onnx, onnx_class, label_is_number, row.sample.place
        )

    def _pair_with_labels(
        self, rows: list[_Row], answers: list[Answer | None]
    ) -> list[tuple[_Row, Any]]:
        """Return each row that has a label, with that label in the form that metrics take."""
        self._label_error: Unjudged | None = None
        if self._answer_kind.is_one_class or self._answer_kind.is_text:
            labels = [answer.label if answer else None for answer in answers]
        else:
            try:
                labels = self._read_labels(rows)
            except Unjudged as error:  # It is a caveat, unless a gate needs the labels.
                self._label_error = error
                return []
        return [(row, label) for row, label in zip(rows, labels) if label is not None]

    def _read_labels(self, rows: list[_Row]) -> list[Any]:
        """Return each row's label, such as its boxes, or None. Raise `Unjudged` for a misfit."""
        checkpoint = self._comparator.reference.model.checkpoint
        samples = [row.sample for row in rows]
        reader = self._answer_kind(self._entry, checkpoint, self._class_names, samples)
        labels = [None if row.onnx.answer is None else reader.label_of(row.sample) for row in rows]
        for row, label in zip(rows, labels):
            if label is not None:
                reader.require_fit(row.sample, label, row.onnx.answer)
        return labels

    def _record_labels_read(self, with_labels: list[tuple[_Row, Any]]) -> None:
        """Show the user what the labels were read as: in one line, and a few on the page."""
        line = self._answer_kind.summary([label for _, label in with_labels], self._class_names)
        self._comparator.reference.run.progress(f"labels: {line}")
        saved = [(row.sample, label) for row, label in with_labels if row.saved]
        self._recorder.send([LabelsRead(line, shown_labels(self._answer_kind, saved))])

    def _answers_record(
        self, answers: list[Answer | None], with_labels: list[tuple[_Row, Any]]
    ) -> Answers:
        """Return what the bundle stores, for the device and for use as a later baseline."""
        file_scores = {}
        for name, scores in self.scores.items():
            file_scores[name] = {scored.id: [scored.label, scored.onnx] for scored in scores}
        saved_labels = {row.id: label for row, label in with_labels if row.saved}
        in_words = [answer for answer in answers if answer]
        return Answers(in_words, file_scores, saved_labels, self._normaliser)

    def _records(self, classes: Classes) -> Iterator[Record]:
        """Yield the figures, and the caveats on the labels."""
        if classes.caveat:
            yield Caveat("labels", classes.caveat, urgent=True)
        if self._has_labels and not self._figures:
            if self._label_error:
                why = self._label_error.title
            elif self._labels_are_folders:
                why = "they name folders"
            else:
                why = "no metric takes such labels"
            yield Caveat("labels", f"The samples' labels were not used: {why.rstrip('.')}.")
        if self._unknown_labels:
            unknown = ", ".join(self._unknown_labels[:_MOST_LABELS_IN_CAVEAT])
            yield Caveat("labels", f"Labels that the model lacks count as wrong: {unknown}.")
        if self._figures:
            yield Figures(list(self._figures.values()))
        if self._figures and self._unlabelled_count:
            count = len(self._scored_rows)
            text = f"Only {count - self._unlabelled_count} of {count} samples have a label."
            yield Caveat("labels", text, urgent=True)

    def figure(self, key: str, name: str = "") -> Figure:
        """Return the figure, on every labelled sample, by which the entry's `key` is judged.

        It is that of the metric `name` or, by default, of the one that has this key as its gate.
        Raise `Unjudged` if the labels cannot give a figure that means something.
        """
        if self._scored_rows is not self._every_row:
            self._score(self._every_row)
        title = f"{self._entry.where(key)} cannot be judged"
        name = name or self._name_of_metric(key)
        if self._label_error:
            raise self._label_error
        if self._has_labels and name not in self._figures:
            keys = " or ".join(dict.fromkeys(f"`{metric.key}`" for metric in self.metrics.values()))
            advice = "Write a `metric` of your own."
            if keys:
                advice = f"This model's answers take {keys}."
            raise Unjudged(title, ["It does not fit these labels and answers.", advice])
        if name not in self._figures:
            raise Unjudged(title, ["No sample has a label. Give `samples` that have labels."])
        figure = self._figures[name]
        unlabelled = self._unlabelled_count
        if figure.labelled < min(LEAST_LABELS, unlabelled):
            problem = f"{unlabelled} samples have no label, and only {figure.labelled} have one."
            raise Unjudged(title, [problem])
        if self._unknown_labels and all(row.label in self._unknown_labels for row in self.labelled):
            labels = ", ".join(self._unknown_labels[:_MOST_LABELS_IN_ERROR])
            names = ", ".join(self._class_names[:_MOST_LABELS_IN_ERROR])
            advice = "Use the model's names or their numbers, or set id2label in its config.json."
            raise Unjudged(title, [f"The labels are {labels}; the model's are {names}.", advice])
        return figure

    def _name_of_metric(self, key: str) -> str:
        """Return the name of the first fitting metric whose gate is `key`, or "" if none is."""
        return next((name for name, metric in self.metrics.items() if metric.key == key), "")

    def assert_meets(self, key: str, bound: float) -> None:
        """Fail unless the file's figure for the gate `key` is at least as good as `bound`."""
        figure = self.figure(key)
        metric = self.metrics[figure.name]

        def meets(value: float) -> bool:
            return metric.sign * (value - bound) >= -_ROUNDING

        def text(value: float) -> str:
            return shown(value, metric.is_share)

        if meets(figure.onnx):
            return
        title = (
            f"{heading(metric.title)} is {text(figure.onnx)} on {figure.labelled} samples; "
            f"`{key}` is {text(bound)}"
        )
        blame = "the export loses it" if meets(figure.pytorch) else "the model itself falls short"
        worst = worst_first(metric, self.scores[figure.name], self.labelled)
        raise Failure(title, [f"PyTorch's is {text(figure.pytorch)}, so {blame}.", *worst])
