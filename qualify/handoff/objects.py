"""What a caller does with a detector's outputs, and the objects of the known answer."""

from typing import Any

import numpy as np

from qualify.cases.case import Case, case_id
from qualify.comparison.case_run import CaseRun
from qualify.comparison.comparator import Comparator
from qualify.portable.answers import placed
from qualify.portable.judge.decisions.objects import ObjectsDecision
from qualify.portable.judge.rule import as_decided

# The settings of a detector's decision that name an output, or some of its columns.
_SOURCES = ("boxes", "scores", "classes", "objectness", "rows", "count", "angle", "keypoints")


def _detector(comparator: Comparator) -> ObjectsDecision | None:
    deciders = (rule.decider for rule in comparator.rules.values())
    return next((decider for decider in deciders if isinstance(decider, ObjectsDecision)), None)


def postprocessing(comparator: Comparator) -> dict[str, Any]:
    """The layout of the outputs and the settings of suppression. It is empty without objects."""
    if not (decision := _detector(comparator)):
        return {}
    settings = {key: getattr(decision, key) for key in _SOURCES if getattr(decision, key)}
    first = decision.reads[0]
    class_axis = comparator.rules[first].class_axis
    settings |= {"columns_along_axis": -1 if class_axis is None else class_axis}
    settings |= {"box_format": decision.box_format, "least_score": decision.threshold}
    if decision.keypoints:
        settings["joint_size"] = decision.joint_size
    if decision.masks:
        settings |= {"mask_weights": decision.masks, "mask_prototypes": decision.prototypes}
        settings["mask_stride"] = decision.mask_stride
    settings |= {key: getattr(decision, key) for key in ("activation", "background")}
    by_caller = decision.nms is None and not decision.classes and decision.nms_after is not None
    if by_caller:
        settings |= {
            "suppression": "by the caller, within each class",
            "overlap": decision.nms_after,
        }
    elif decision.nms is not None and decision.nms < 1:
        settings |= {"suppression": "in the graph", "overlap": decision.nms}
    else:
        settings["suppression"] = "none"
    settings["most_objects"] = decision.most
    return {key: value for key, value in settings.items() if value is not None}


def known_objects(comparator: Comparator, case: Case, case_run: CaseRun) -> dict[str, Any]:
    """PyTorch's objects for the known input, in its own pixels if the task says where it lies."""
    if not (decision := _detector(comparator)):
        return {}
    reference, outputs = comparator.reference, case_run.expectation.outputs
    outputs, _ = as_decided(outputs, outputs, {}, comparator.rules)
    found = decision.reported(outputs, 0)
    objects = decision.described(outputs, found, reference.facts.labels)
    if decision.masks:
        for item, logits in zip(objects, decision.mask_logits(outputs, found)):
            item["mask_cells"] = int((logits > 0).sum())

    def measure() -> list[float]:
        numbers = reference.model.task.box_placement(case.inputs[0]) if case.inputs else None
        return list(map(float, numbers or ()))

    placement = reference.memo.value(["placement", case_id(case)], list[float], measure)
    scale, shift = np.reshape(placement or (1, 1, 0, 0), (2, 2))
    unit = "the picture's pixels" if placement else "the outputs' own units"
    return {"objects": placed(objects, scale, shift), "objects_are_in": unit}
