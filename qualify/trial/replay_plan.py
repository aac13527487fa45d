"""What the replay needs to know of a model, as it is stored in signoff.json."""

from dataclasses import asdict
from typing import Any

from qualify.cases.space import Space
from qualify.config.spec import Spec
from qualify.device.rules import Rule
from qualify.graph.signature import Signature

_USUAL_TOKENS = 128


def replay_plan(
    spec: Spec, signature: Signature, space: Space, rules: dict[str, Rule]
) -> dict[str, Any]:
    bounds = {
        "min": signature.dims_at({axis: low for axis, (low, _) in space.axes.items()}),
        "opt": signature.dims_at(space.shape(1, space.length_of(_USUAL_TOKENS))),
        "max": signature.dims_at({axis: high for axis, (_, high) in space.axes.items()}),
    }
    precision, target = signature.graph.precision, spec.target
    return {
        "binding": asdict(signature.binding),
        "rules": {name: asdict(rule) for name, rule in rules.items()},
        "least_agreement": spec.limits(precision)["agreement"],
        "precision": precision,
        "profile": {
            name: {bound: dims[name] for bound, dims in bounds.items()}
            for name in bounds["min"]
            if signature.is_dynamic(name)
        },
        "provider": target.provider if target else "cpu",
        "tensorrt": target.tensorrt if target else "",
        "budget": spec.budget,
    }
