"""What a caller does with a detector's outputs, and the objects of the known answer."""

from typing import Any

import numpy as np

from qualify.cases.case import Case, case_id
from qualify.comparison.case_run import CaseRun
from qualify.comparison.comparator import Comparator
from qualify.portable.answers import placed
from qualify.portable.judge.decisions.objects import ObjectsDecision
from qualify.portable.judge.rule import as_decided

_SOURCES = ("boxes", "scores", "classes", "objectness", "rows", "count", "angle", "keypoints")


def _detector(comparator: Comparator) -> ObjectsDecision | None:
    deciders = (rule.decider for rule in comparator.rules.values())
    return next((own for own in deciders if isinstance(own, ObjectsDecision)), None)


def postprocessing(comparator: Comparator) -> dict[str, Any]:
    """The layout of the outputs and the settings of suppression. It is empty without objects."""
    if not (decision := _detector(comparator)):
        return {}
    steps = {key: getattr(decision, key) for key in _SOURCES if getattr(decision, key)}
    first = decision.reads[0]
    class_axis = comparator.rules[first].class_axis
    steps |= {"columns_along_axis": -1 if class_axis is None else class_axis}
    steps |= {"box_format": decision.box_format, "least_score": decision.threshold}
    if decision.keypoints:
        steps["joint_size"] = decision.joint_size
    if decision.masks:
        steps |= {"mask_weights": decision.masks, "mask_prototypes": decision.prototypes}
        steps["mask_stride"] = decision.mask_stride
    steps |= {key: getattr(decision, key) for key in ("activation", "background")}
    by_caller = decision.nms is None and not decision.classes and decision.nms_after is not None
    if by_caller:
        steps |= {"suppression": "by the caller, within each class", "overlap": decision.nms_after}
    elif decision.nms is not None and decision.nms < 1:
        steps |= {"suppression": "in the graph", "overlap": decision.nms}
    else:
        steps["suppression"] = "none"
    steps["most_objects"] = decision.most
    return {key: value for key, value in steps.items() if value is not None}


def known_objects(comparator: Comparator, case: Case, case_run: CaseRun) -> dict[str, Any]:
    """PyTorch's objects for the known input, in its own pixels if the task says where it lies."""
    if not (decision := _detector(comparator)):
        return {}
    reference, outputs = comparator.reference, case_run.expectation.outputs
    outputs, _ = as_decided(outputs, outputs, {}, comparator.rules)
    found = decision.reported(outputs, 0)
    objects = decision.described(outputs, found, reference.facts.labels)
    for item, logits in zip(
        objects, decision.mask_logits(outputs, found) if decision.masks else ()
    ):
        item["mask_cells"] = int((logits > 0).sum())

    def measure() -> list[float]:
        numbers = reference.model.task.box_placement(case.inputs[0]) if case.inputs else None
        return list(map(float, numbers or ()))

    placement = reference.memo.value(["placement", case_id(case)], list[float], measure)
    scale, shift = np.reshape(placement or (1, 1, 0, 0), (2, 2))
    unit = "the picture's pixels" if placement else "the outputs' own units"
    return {"objects": placed(objects, scale, shift), "objects_are_in": unit}
