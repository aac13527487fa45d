"""Stops a run whose gates cannot be judged, before any model loads.

A gate is a key of the entry that bounds a metric, such as `min_f1` or `max_wer`.
"""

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

# These fit so many kinds of answer that their labels can be checked only once the model has run.
_GENERAL_GATES = {"min_accuracy", "min_metric", "max_metric"}


def check_gates(entry: Entry, checkpoint: Checkpoint) -> None:
    """Raise `Unjudged` if the samples or config.json show that a gate cannot be judged."""
    if entry.metric:
        # Only to see that the user's function can be imported, so its gate needs no key yet.
        own_metric(entry.metric, key="", home=entry.file.parent)
    if entry.gates or entry.baseline:
        _require_greedy_decoding(entry, checkpoint)
    keys = sorted(entry.gates.keys() - _GENERAL_GATES)
    if not keys:
        return
    if not entry.samples:
        raise Unjudged(f"{entry.where(keys[0])} needs `samples` with labels", blocking=True)
    task = task_class(entry)
    config = read_json(checkpoint.path / "config.json")
    samples = list(every_sample(entry, task.sample_form))
    is_built_in = entry.task in TASKS  # A custom task may not be a transformers model.
    id2label = config.get("id2label", {}) if is_built_in else {}
    classes = task.labels or [id2label[number] for number in sorted(id2label, key=int)]
    class_names = list(map(str, classes))
    is_yolo = issubclass(task, TASKS["yolo"])
    if is_yolo:
        class_names = read_checkpoint(checkpoint.path).names
    for key in keys:
        kind_name = _likely_answer_kind(entry, key, config, samples)
        if not (is_yolo and kind_name == "objects"):  # YOLO's own mAP needs no library.
            _require_libraries(entry, kind_name)
        reader = kind_named(kind_name)(entry, checkpoint, class_names, samples)
        # All are read, since `label_of` raises for one that does not fit the model.
        labels = [reader.label_of(sample) for sample in samples]
        if all(label is None for label in labels):
            advice = "No sample has a label for it. The manual's page on metrics has the forms."
            raise Unjudged(f"{entry.where(key)} cannot be judged", [advice], blocking=True)


def _require_greedy_decoding(entry: Entry, checkpoint: Checkpoint) -> None:
    """Raise `Unjudged` if a decoder's settings ask for more than greedy decoding, such as beams.

    A metric of qualify's greedy texts would then say little about the texts that users get.
    """
    if entry.options.get("greedy") or not issubclass(task_class(entry), GenerationTask):
        return
    file = checkpoint.path / "generation_config.json"
    if not file.is_file():
        file = checkpoint.path / "config.json"
    if ignored_settings := not_followed(read_json(file)):
        key = next(iter(entry.gates), "baseline")
        raise Unjudged(
            f"{entry.where(key)} cannot be judged",
            [
                f"{file.name} sets {', '.join(ignored_settings)}, and qualify decodes greedily.",
                "If the device does so too, accept that with `options = { greedy = true }`.",
            ],
            blocking=True,
        )


def _likely_answer_kind(entry: Entry, key: str, config: Any, samples: list[Sample]) -> str:
    """Guess the name of the model's `AnswerKind`, which only a loaded model tells for certain."""
    gate_kinds: list[str] = []
    for metric in built_in().values():
        if metric.key == key:
            gate_kinds += metric.kinds
    annotated_kinds = {sample.truth.kind for sample in samples if sample.truth}
    for kind_name in gate_kinds:
        if kind_name in annotated_kinds:
            return kind_name
    if key != "min_f1":
        return gate_kinds[0]
    is_multi_label = config.get("problem_type") == "multi_label_classification"
    has_one_logit = len(config.get("id2label", ())) == 1
    if is_multi_label or has_one_logit or entry.task not in TASKS:
        return "classes"  # Any number of them for each sample.
    return "class"  # Exactly one.


def _require_libraries(entry: Entry, kind_name: str) -> None:
    """Raise `Unjudged` if a gated metric for this kind of answer lacks its library."""
    for metric in built_in().values():
        is_gated = metric.key in entry.gates and kind_name in metric.kinds
        if is_gated and metric.library and not find_spec(metric.library):
            title = f"{entry.where(metric.key)} needs {metric.library}"
            advice = 'Get it with the extra: pip install "pytest-qualify[metrics]"'
            raise Unjudged(title, [advice], blocking=True)
