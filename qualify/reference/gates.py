"""Stops a run whose gates on metrics cannot be judged, before any model loads."""

from importlib.util import find_spec
from typing import Any

from qualify.config.entry import Entry
from qualify.config.keys import TASKS
from qualify.config.samples import Sample, every_sample
from qualify.errors import Unjudged
from qualify.metrics import built_in
from qualify.metrics._own import own_metric
from qualify.reference.answer_kinds import kind_named
from qualify.reference.checkpoint import Checkpoint
from qualify.reference.loading import task_class
from qualify.tasks._shared.generation import GenerationTask
from qualify.tasks._shared.generation_settings import not_followed
from qualify.tasks._yolo.files import read_checkpoint
from qualify.users_files import read_json


def check_gates(entry: Entry, checkpoint: Checkpoint) -> None:
    """As far as the samples and the checkpoint's config.json tell."""
    if entry.metric:
        own_metric(entry.metric, "", entry.file.parent)
    if entry.gates or entry.baseline:
        _require_followed_settings(entry, checkpoint)
    if not (keys := sorted(entry.gates.keys() - {"min_accuracy", "min_metric", "max_metric"})):
        return
    if not entry.samples:
        raise Unjudged(f"{entry.where(keys[0])} needs `samples` with labels", blocking=True)
    task, config = task_class(entry), read_json(checkpoint.path / "config.json")
    samples = list(every_sample(entry, task.sample_form))
    by_id = config.get("id2label", {}) if entry.task in TASKS else {}
    names = list(map(str, task.labels or [by_id[at] for at in sorted(by_id, key=int)]))
    if is_yolo := issubclass(task, TASKS["yolo"]):
        names = read_checkpoint(checkpoint.path).names
    for key in keys:
        kind = _likely_kind(entry, key, config, samples)
        if not (is_yolo and kind == "objects"):
            _require_libraries(entry, kind)
        labels = kind_named(kind)(entry, checkpoint, names, samples)
        if not sum(labels.label_of(sample) is not None for sample in samples):  # Each must fit.
            advice = "No sample has a label for it. The manual's page on metrics has the forms."
            raise Unjudged(f"{entry.where(key)} cannot be judged", [advice], blocking=True)


def _require_followed_settings(entry: Entry, checkpoint: Checkpoint) -> None:
    """The figure of greedy texts is not that of a team that samples, or searches with beams."""
    if entry.options.get("greedy") or not issubclass(task_class(entry), GenerationTask):
        return
    file = checkpoint.path / "generation_config.json"
    file = file if file.is_file() else checkpoint.path / "config.json"
    if dropped := not_followed(read_json(file)):
        raise Unjudged(
            f"{entry.where(next(iter(entry.gates), 'baseline'))} cannot be judged",
            [
                f"{file.name} sets {', '.join(dropped)}, and qualify decodes greedily.",
                "If the device does so too, accept that with `options = { greedy = true }`.",
            ],
            blocking=True,
        )


def _likely_kind(entry: Entry, key: str, config: Any, samples: list[Sample]) -> str:
    """That of the model's answers, which only a loaded model can say for certain."""
    kinds = [kind for metric in built_in().values() if metric.key == key for kind in metric.kinds]
    given = {sample.truth.kind for sample in samples if sample.truth}
    if annotated := [kind for kind in kinds if kind in given]:
        return annotated[0]
    if key != "min_f1":
        return kinds[0]
    several = config.get("problem_type") == "multi_label_classification"
    lone = len(config.get("id2label", ())) == 1
    return "classes" if several or lone or entry.task not in TASKS else "class"


def _require_libraries(entry: Entry, kind: str) -> None:
    for metric in built_in().values():
        needed = metric.key in entry.gates and kind in metric.kinds and metric.library
        if needed and not find_spec(needed):
            advice = 'Get it with the extra: pip install "pytest-qualify[metrics]"'
            raise Unjudged(f"{entry.where(metric.key)} needs {needed}", [advice], blocking=True)
