"""interface.json: how to feed each engine, and what comes back."""

from dataclasses import asdict
from typing import Any

from qualify.candidate.candidate import Candidate
from qualify.candidate.part import Part
from qualify.graph.outline import Declared
from qualify.handoff.recipe import Recipe
from qualify.reference.call_facts import Tensor
from qualify.reference.reference import Reference

_FED = {
    "new_ids": "the prompt at the first step, and then the token that was chosen last",
    "mask_so_far": "1 for each token so far, and 0 for padding",
    "new_positions": "each new token's place among its row's tokens, from 0",
    "cache_position": "each new token's place in the cache",
    "use_cache_branch": "false at the first step, and then true",
}


def interface(reference: Reference, candidate: Candidate, recipe: Recipe) -> dict[str, Any]:
    facts, script = reference.facts, candidate.script
    found: dict[str, Any] = {
        "parts": {
            name: _part(part, reference, candidate) for name, part in candidate.parts.items()
        },
        "preprocessing": recipe.steps,
        "preprocessing_checked": recipe.is_checked,
        "preprocessing_note": recipe.note,
        "labels": facts.labels,
    }
    if script.loops:
        calls = {"opening": script.opening, "steps": script.steps}
        order = {key: [call.part for call in own] for key, own in calls.items()}
        keeps = {key: [call.carried for call in own] for key, own in calls.items()}
        tokens = asdict(script.decoding) if script.decoding else {}
        found["loop"] = order | {"keeps": keeps}
        found["loop"] |= {key: tokens[key] for key in tokens if key not in ("prompt", "mask")}
    return found


def engine_dtype(dtype: str, reference: Reference) -> str:
    """TensorRT 8 has no INT64, and narrows the file's."""
    target = reference.entry.profile
    narrows = target and target.provider == "tensorrt" and target.before("9.0")
    return "int32" if narrows and dtype == "int64" else dtype


def _part(part: Part, reference: Reference, candidate: Candidate) -> dict[str, Any]:
    signature, profile, facts = part.signature, part.profile, reference.facts
    calls = [call for call in candidate.script.bindings if call.part == part.name]
    carried = {n: out for call in candidate.script.bindings for n, out in call.carried.items()}
    sources = {theirs: ours for call in calls for ours, theirs in call.inputs.items()}

    def described(name: str, tensor: Tensor, declared: Declared) -> dict[str, Any]:
        fixed = {axis for axis, (low, high) in signature.ranges.items() if low == high}
        dims = declared.dims or [""] * len(tensor.dims)
        shape = [
            dim
            if isinstance(dim, int)
            else size
            if axis in fixed
            else axis or (size if name in sources else dim)
            for axis, size, dim in zip(tensor.axes, tensor.dims, dims)
        ]
        dtypes = {"dtype": declared.dtype, "engine_dtype": engine_dtype(declared.dtype, reference)}
        return {"name": name, **dtypes, "shape": shape, "layout": _layout(tensor, name in sources)}

    def fed(name: str, tensor: Tensor) -> str:
        source = sources[name]
        if source in carried:
            start = facts.inputs[source].implied if source in facts.inputs else ""
            return "; ".join(filter(None, [f"the last {carried[source]}", start]))
        return _FED.get(source, tensor.implied)

    def source(name: str, tensor: Tensor) -> dict[str, str]:
        """The same as `fed`, for a program."""
        ours = sources[name]
        if ours in carried:
            kind = "state"
        elif ours in _FED and candidate.script.decoding:
            kind = "decoding"
        elif ours in candidate.script.framed:
            kind = "frame"
        else:
            kind = "implied" if tensor.implied else "preprocessing"
        return {"kind": kind, "name": ours}

    binding, graph = signature.binding, part.graph
    inputs = [
        described(name, signature.inputs[ours], graph.inputs[name])
        | {"profile": profile[name], "fed": fed(name, signature.inputs[ours])}
        | {"source": source(name, signature.inputs[ours])}
        for ours, name in binding.inputs.items()
    ]
    outputs = [
        described(name, signature.outputs[ours], graph.outputs[name])
        for ours, name in binding.outputs.items()
    ]
    return {"file": f"model/{part.name}.onnx", "inputs": inputs, "outputs": outputs}


def _layout(tensor: Tensor, is_input: bool) -> list[str]:
    """A name for each axis, outermost first."""
    usual = ["", *["features"] * len(tensor.dims)]
    if is_input and len(tensor.dims) == 4 and {1, 3} & {tensor.dims[1], tensor.dims[3]}:
        is_first = tensor.dims[1] in (1, 3) and tensor.axes[1] is None
        usual[1:] = ["channels", "height", "width"] if is_first else ["height", "width", "channels"]
    elif tensor.decision.name in ("argmax", "ctc", "threshold"):
        usual = ["", *["position"] * (len(tensor.dims) - 1)]
        usual[tensor.class_axis or -1] = "classes"
    return [axis or name or "features" for axis, name in zip(tensor.axes, usual)]
