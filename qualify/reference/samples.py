"""Divides an entry's real inputs into those that judge the file and those that calibrate it."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from qualify.array_files import LABEL, arrays_for, is_array_file, read_arrays, rows_of
from qualify.cache.digest import digest
from qualify.cases.batches import Batch
from qualify.cases.case import Case, sample_id
from qualify.cases.space import Space
from qualify.cases.storage import from_data, to_data
from qualify.config.entry import Entry
from qualify.config.samples import Sample, Samples, read_samples
from qualify.errors import Unjudged
from qualify.portable.arrays import Arrays, Shape
from qualify.portable.judge.constants import LEAST_VALUES
from qualify.reference.loading import task_class
from qualify.reference.model import Model
from qualify.reference.quiet import quiet
from qualify.task import Task

_CALIBRATION_STRIDE = 3  # If the entry has no `calibration`, every third sample calibrates.
_MOST_TO_CALIBRATE = 128


class SampleSets(NamedTuple):
    """An entry's samples, by what they are used for."""

    judging: Samples  # The one of typical size comes first.
    calibrating: Samples
    typical: Shape  # The shape of the first judging sample. It is empty if there is none.


class _ShapedSample(NamedTuple):
    sample: Sample
    shape: Shape  # Once the task has encoded it.


def read_sample_files(entry: Entry) -> dict[str, Samples]:
    """Return the samples that the entry names, under the keys "samples" and "calibration"."""
    keys = []
    if entry.samples:
        keys.append("samples")
    if entry.calibrates and entry.calibration:
        keys.append("calibration")
    return {key: read_samples(entry, key, task_class(entry).sample_form) for key in keys}


def encoded(model: Model, samples: Sequence[Sample]) -> Batch:
    """Return the samples as one batch. Raise `Unjudged` for the first that cannot be encoded."""
    try:
        return model.batch(Case(inputs=[sample.value for sample in samples]))
    except Unjudged as failure:
        if len(samples) > 1:
            for sample in samples:
                encoded(model, [sample])  # The one at fault raises, with its own place.
        title = f"The sample at {samples[0].place} cannot be encoded. Mend or remove it."
        raise Unjudged(title, failure.facts, cause=failure.cause, blocking=True) from None


def sample_sets(entry: Entry, files: dict[str, Samples], model: Model) -> SampleSets:
    """Divide the result of `read_sample_files`, or else the task's built-in samples, into sets.

    No input is twice in one set, under any name. The order within the files changes nothing.
    """
    files = {
        key: _split_into_rows(samples, getattr(entry, key).limit, model)
        for key, samples in files.items()
    }
    samples = files.get("samples") or _built_in_samples(model)
    calibration = files.get("calibration")

    distinct = _distinct(samples, model)
    calibrating = {}
    if calibration:
        calibrating = _distinct(calibration, model)
    elif entry.calibrates:
        calibrating = dict(list(distinct.items())[_CALIBRATION_STRIDE - 1 :: _CALIBRATION_STRIDE])
    calibrating = dict(list(calibrating.items())[:_MOST_TO_CALIBRATE])

    set_apart = calibrating if entry.sets_samples_apart else {}
    judging = [shaped for key, shaped in distinct.items() if key not in set_apart]
    _move_median_to_front(judging)
    if entry.quantises:
        _require_enough_for_int8(entry, len(judging), len(calibrating))

    calibration = calibration or replace(samples, source=f"{samples.source}, every third")
    return SampleSets(
        replace(samples, used=tuple(shaped.sample for shaped in judging)),
        replace(calibration, used=tuple(shaped.sample for shaped in calibrating.values())),
        judging[0].shape if judging else {},
    )


def _move_median_to_front(samples: list[_ShapedSample]) -> None:
    """Move the sample of median size to the front of the list."""
    if not samples:
        return
    sizes = [math.prod(shaped.shape.values()) for shaped in samples]
    by_size = sorted(range(len(samples)), key=lambda index: sizes[index])
    median = samples.pop(by_size[len(samples) // 2])
    samples.insert(0, median)


def _split_into_rows(samples: Samples, limit: int, model: Model) -> Samples:
    """Return the samples with each .npz batch split into rows, of which at most `limit` stay."""
    if not any(is_array_file(sample.value) for sample in samples.used):
        return samples
    rows = list(each_row(samples.used, model))
    total = samples.found + len(rows) - len(samples.used)
    evenly_spread = np.linspace(0, len(rows) - 1, min(limit, len(rows))).round().astype(int)
    return replace(samples, used=tuple(rows[index] for index in evenly_spread), found=total)


def each_row(samples: Iterable[Sample], model: Model) -> Iterator[Sample]:
    """Yield the samples, but for an .npz file that holds a batch, yield each of its rows.

    Only the task knows how many dimensions a row has, so such a file makes the model load.
    """
    ranks: dict[str, int] = {}
    for sample in samples:
        if is_array_file(sample.value) and _reads_array_files(model.task):
            ranks = ranks or _row_ranks(model)
            yield from _rows_of_array_file(sample, ranks)
        else:
            yield sample


def _rows_of_array_file(sample: Sample, ranks: dict[str, int]) -> Iterator[Sample]:
    """Yield a sample for each row of an .npz file. `ranks` has the rank of a row of each input."""
    stored = read_arrays(sample.value)
    label_is_an_input = LABEL in ranks
    if label_is_an_input:
        sample = replace(sample, label=None)
    try:
        arrays = arrays_for(list(ranks), stored)
        rows = rows_of(arrays, ranks)
        labels = np.ravel([] if label_is_an_input else stored.get(LABEL, []))
        if len(labels) not in (0, len(rows)):
            raise ValueError(f"it has {len(labels)} values in {LABEL!r} for {len(rows)} rows")
    except ValueError as problem:
        title = f"The sample at {sample.place} does not fit the model: {problem}."
        raise Unjudged(title, blocking=True) from None
    is_one_row = all(array.ndim == ranks[name] for name, array in arrays.items())
    if is_one_row:
        yield sample
        return
    for index, row in enumerate(rows):
        label = str(labels[index]) if len(labels) else sample.label
        yield Sample(row, label, f"{sample.place}, row {index + 1}")


def _reads_array_files(task: Task) -> bool:
    """Whether the task leaves the reading of .npz files to qualify.

    A task with an `encode` of its own gets the file's path, and may read it in any way.
    """
    return type(task).encode.__module__ in ("qualify.task", "qualify.tasks.module")


def _row_ranks(model: Model) -> dict[str, int]:
    """Return the number of dimensions in one row of each input."""
    task = model.task
    space = Space.of(task)
    smallest = space.nearest(next(space.corners()))
    batch = model.batch(Case(smallest))
    return {name: batch.row_of(name, axes, 0).ndim for name, axes in task.inputs.items()}


def _built_in_samples(model: Model) -> Samples:
    def compute() -> tuple[Any, Arrays]:
        with quiet():
            samples = model.task.samples()
        arrays: Arrays = {}
        return to_data(samples, arrays), arrays

    values = from_data(*model.memo.arrays("samples", compute))
    rows = [Sample(value, None, f"built-in, row {index + 1}") for index, value in enumerate(values)]
    return Samples(tuple(rows), len(values), "built-in")


def _distinct(samples: Samples, model: Model) -> dict[str, _ShapedSample]:
    """Return one sample for each hash of encoded inputs, in the order of those hashes."""
    ids = [sample_id(sample.value) for sample in samples.used]

    def encode() -> list[tuple[str, Shape]]:
        batches = (encoded(model, [sample]) for sample in samples.used)
        return [(digest(batch.inputs), batch.shape) for batch in batches]

    def order(row: tuple[tuple[str, Shape], str, Sample]) -> tuple[str, str, str]:
        """The id and the label decide which copy stays, whatever the order in the file."""
        (inputs_hash, _), id_of_sample, sample = row
        return inputs_hash, id_of_sample, sample.labelled_as

    encodings = model.memo.value(["encoded", ids], list[tuple[str, Shape]], encode)
    rows = sorted(zip(encodings, ids, samples.used), key=order)
    return {inputs_hash: _ShapedSample(sample, shape) for (inputs_hash, shape), _, sample in rows}


def _require_enough_for_int8(entry: Entry, judging: int, calibrating: int) -> None:
    """Raise `Unjudged` if these numbers of samples are too few to judge and to calibrate."""
    needed = entry.amend(entry.policy).min_samples
    if judging >= needed and calibrating >= LEAST_VALUES:
        return
    title = f"INT8 needs {needed} samples to judge it and {LEAST_VALUES} others to calibrate it"
    total_to_judge = needed * _CALIBRATION_STRIDE // (_CALIBRATION_STRIDE - 1)
    total_to_calibrate = _CALIBRATION_STRIDE * LEAST_VALUES
    least = max(total_to_judge, total_to_calibrate)
    advice = f"Give at least {least} in {entry.where('samples')}, or add `calibration`."
    if entry.calibration:
        advice = "An input that is in both `samples` and `calibration` only calibrates."
    facts = [f"There are {judging} and {calibrating}. Copies count once.", advice]
    raise Unjudged(title, facts, blocking=True)
