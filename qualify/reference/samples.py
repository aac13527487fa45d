"""The real inputs that judge a file, and those that a conversion learns from."""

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

_EVERY = 3
_MOST_TO_CALIBRATE = 128


class SampleSets(NamedTuple):
    judging: Samples  # The one of typical size comes first.
    calibrating: Samples
    typical: Shape  # That sample's. It is empty if there is none.


class _Encoded(NamedTuple):
    sample: Sample
    shape: Shape


def read_files(entry: Entry) -> dict[str, Samples]:
    """By the entry's key."""
    keys = {"samples": entry.samples, "calibration": entry.calibrates and entry.calibration}
    return {
        key: read_samples(entry, key, task_class(entry).sample_form) for key in keys if keys[key]
    }


def encoded(model: Model, samples: Sequence[Sample]) -> Batch:
    try:
        return model.batch(Case(inputs=[sample.value for sample in samples]))
    except Unjudged as failure:
        for sample in samples if samples[1:] else ():
            encoded(model, [sample])
        title = f"The sample at {samples[0].place} cannot be encoded. Mend or remove it."
        raise Unjudged(title, failure.facts, cause=failure.cause, blocking=True) from None


def sample_sets(entry: Entry, files: dict[str, Samples], model: Model) -> SampleSets:
    """No input is twice in one set, under any name. The files' order changes nothing."""
    files = {key: _by_rows(found, getattr(entry, key).limit, model) for key, found in files.items()}
    samples, given = files.get("samples") or _built_in(model), files.get("calibration")
    judging, calibrating = _distinct(samples, model), {}
    if given:
        calibrating = _distinct(given, model)
    elif entry.calibrates:
        calibrating = dict([*judging.items()][_EVERY - 1 :: _EVERY])
    calibrating = dict([*calibrating.items()][:_MOST_TO_CALIBRATE])
    set_apart = calibrating if entry.sets_samples_apart else {}
    rest = [item for key, item in judging.items() if key not in set_apart]
    by_size = sorted(range(len(rest)), key=lambda at: math.prod(rest[at].shape.values()))
    if rest:
        rest.insert(0, rest.pop(by_size[len(rest) // 2]))
    if entry.quantises:
        _require_enough(entry, len(rest), len(calibrating))
    given = given or replace(samples, source=f"{samples.source}, every third")
    return SampleSets(
        replace(samples, used=tuple(item.sample for item in rest)),
        replace(given, used=tuple(item.sample for item in calibrating.values())),
        rest[0].shape if rest else {},
    )


def _by_rows(samples: Samples, limit: int, model: Model) -> Samples:
    """The samples, with one for each row of an .npz file that holds a batch."""
    if not any(is_array_file(sample.value) for sample in samples.used):
        return samples
    rows = list(each_row(samples.used, model))
    found = samples.found + len(rows) - len(samples.used)
    spread = np.linspace(0, len(rows) - 1, min(limit, len(rows))).round().astype(int)
    return replace(samples, used=tuple(rows[at] for at in spread), found=found)


def each_row(samples: Iterable[Sample], model: Model) -> Iterator[Sample]:
    """The samples, with an .npz file that holds a batch taken apart. Only the task knows a row."""
    ranks: dict[str, int] = {}
    for sample in samples:
        if not (is_array_file(sample.value) and _reads_array_files(model.task)):
            yield sample
            continue
        ranks = ranks or _row_ranks(model)
        held = read_arrays(sample.value)
        if LABEL in ranks:
            sample = replace(sample, label=None)
        try:
            arrays = arrays_for(list(ranks), held)
            rows = rows_of(arrays, ranks)
            labels = np.ravel(held.get(LABEL, []) if LABEL not in ranks else [])
            if len(labels) not in (0, len(rows)):
                raise ValueError(f"it has {len(labels)} values in {LABEL!r} for {len(rows)} rows")
        except ValueError as problem:
            title = f"The sample at {sample.place} does not fit the model: {problem}."
            raise Unjudged(title, blocking=True) from None
        if all(array.ndim == ranks[name] for name, array in arrays.items()):
            yield sample
            continue
        for at, row in enumerate(rows):
            label = str(labels[at]) if len(labels) else sample.label
            yield Sample(row, label, f"{sample.place}, row {at + 1}")


def _reads_array_files(task: Task) -> bool:
    """A task with an `encode` of its own gets the file's path, and may read it in any way."""
    return type(task).encode.__module__ in ("qualify.task", "qualify.tasks.module")


def _row_ranks(model: Model) -> dict[str, int]:
    task, space = model.task, Space.of(model.task)
    batch = model.batch(Case(space.nearest(next(space.corners()))))
    return {name: batch.row_of(name, axes, 0).ndim for name, axes in task.inputs.items()}


def _built_in(model: Model) -> Samples:
    def compute() -> tuple[Any, Arrays]:
        with quiet():
            samples = model.task.samples()
        arrays: Arrays = {}
        return to_data(samples, arrays), arrays

    values = from_data(*model.memo.arrays("samples", compute))
    rows = (Sample(value, None, f"built-in, row {at + 1}") for at, value in enumerate(values))
    return Samples(tuple(rows), len(values), "built-in")


def _distinct(samples: Samples, model: Model) -> dict[str, _Encoded]:
    """By the hash of what the model gets, in the order of those hashes."""
    names = [sample_id(sample.value) for sample in samples.used]

    def encode() -> list[tuple[str, Shape]]:
        batches = (encoded(model, [sample]) for sample in samples.used)
        return [(digest(batch.inputs), batch.shape) for batch in batches]

    found = model.memo.value(["encoded", names], list[tuple[str, Shape]], encode)
    rows = sorted(zip(found, names, samples.used), key=lambda r: (r[0][0], r[1], r[2].labelled_as))
    return {key: _Encoded(sample, shape) for (key, shape), _, sample in rows}


def _require_enough(entry: Entry, judging: int, calibrating: int) -> None:
    needed = entry.amend(entry.policy).min_samples
    if judging < needed or calibrating < LEAST_VALUES:
        title = f"INT8 needs {needed} samples to judge it and {LEAST_VALUES} others to calibrate it"
        least = max(needed * _EVERY // (_EVERY - 1), _EVERY * LEAST_VALUES)
        advice = f"Give at least {least} in {entry.where('samples')}, or add `calibration`."
        if entry.calibration:
            advice = "An input that is in both `samples` and `calibration` only calibrates."
        facts = [f"There are {judging} and {calibrating}. Copies count once.", advice]
        raise Unjudged(title, facts, blocking=True)
