"""interface.json: how to feed each engine, and what comes back."""

from dataclasses import asdict
from typing import Any

from qualify.candidate.candidate import Candidate
from qualify.candidate.part import Part
from qualify.graph.outline import Declared
from qualify.handoff.recipe import Recipe
from qualify.portable.runners.script import Script
from qualify.reference.call_facts import Tensor
from qualify.reference.reference import Reference

# What a decoding loop feeds, in words.
_FED = {
    "new_ids": "the prompt at the first step, and then the token that was chosen last",
    "mask_so_far": "1 for each token so far, and 0 for padding",
    "new_positions": "each new token's place among its row's tokens, from 0",
    "cache_position": "each new token's place in the cache",
    "use_cache_branch": "false at the first step, and then true",
}


def interface(reference: Reference, candidate: Candidate, recipe: Recipe) -> dict[str, Any]:
    """The content of interface.json, apart from its known answer and its postprocessing."""
    script = candidate.script
    content: dict[str, Any] = {
        "parts": {name: _part(part, reference, script) for name, part in candidate.parts.items()},
        "preprocessing": recipe.steps,
        "preprocessing_checked": recipe.is_checked,
        "preprocessing_note": recipe.note,
        "labels": reference.facts.labels,
    }
    if script.loops:
        content["loop"] = _loop(script)
    return content


def _loop(script: Script) -> dict[str, Any]:
    """The order of the calls, the state that each keeps, and how a decoder chooses its tokens."""
    stages = {"opening": script.opening, "steps": script.steps}
    loop: dict[str, Any] = {stage: [call.part for call in calls] for stage, calls in stages.items()}
    loop["keeps"] = {stage: [call.carried for call in calls] for stage, calls in stages.items()}
    if script.decoding:
        settings = asdict(script.decoding)
        loop |= {key: settings[key] for key in settings if key not in ("prompt", "mask")}
    return loop


def engine_dtype(dtype: str, reference: Reference) -> str:
    """The type that a file's tensor has in the engine. TensorRT 8 narrows INT64 to INT32."""
    target = reference.entry.profile
    narrows = target and target.provider == "tensorrt" and target.before("9.0")
    return "int32" if narrows and dtype == "int64" else dtype


def _part(part: Part, reference: Reference, script: Script) -> dict[str, Any]:
    """One ONNX file's entry: its inputs with where their values come from, and its outputs."""
    signature, profile = part.signature, part.profile
    calls = [call for call in script.bindings if call.part == part.name]
    # The file's name for an input -> the name of the value that it is fed.
    sources = {name: source for call in calls for source, name in call.inputs.items()}
    fixed_axes = {axis for axis, (low, high) in signature.ranges.items() if low == high}

    def described(name: str, tensor: Tensor, declared: Declared) -> dict[str, Any]:
        is_input = name in sources
        return {
            "name": name,
            "dtype": declared.dtype,
            "engine_dtype": engine_dtype(declared.dtype, reference),
            "shape": _shape(tensor, declared, fixed_axes, is_input),
            "layout": _layout(tensor, is_input),
        }

    inputs = []
    for task_name, name in signature.binding.inputs.items():
        tensor, source = signature.inputs[task_name], sources[name]
        origin = {
            "profile": profile[name],
            "fed": _fed(source, tensor, reference, script),
            "source": {"kind": _kind_of_source(source, tensor, script), "name": source},
        }
        inputs.append(described(name, tensor, part.graph.inputs[name]) | origin)
    outputs = [
        described(name, signature.outputs[task_name], part.graph.outputs[name])
        for task_name, name in signature.binding.outputs.items()
    ]
    return {"file": f"model/{part.name}.onnx", "inputs": inputs, "outputs": outputs}


def _shape(
    tensor: Tensor, declared: Declared, fixed_axes: set[str], is_input: bool
) -> list[int | str]:
    """A number for each size that never changes, and a name for each other one."""
    shape: list[int | str] = []
    for axis, size, dim in zip(tensor.axes, tensor.dims, declared.dims or [""] * len(tensor.dims)):
        if isinstance(dim, int):
            shape.append(dim)
        elif axis in fixed_axes:
            shape.append(size)
        elif axis:
            shape.append(axis)
        else:  # An input's unnamed axis is fixed, but an output's may vary.
            shape.append(size if is_input else dim)
    return shape


def _carried(script: Script) -> dict[str, str]:
    """Each state, with the output that gives its next value."""
    return {state: output for call in script.bindings for state, output in call.carried.items()}


def _fed(source: str, tensor: Tensor, reference: Reference, script: Script) -> str:
    """What to feed an input, in words. It is empty for one that preprocessing makes."""
    if source not in _carried(script):
        return _FED.get(source, tensor.implied)
    text = f"the last {_carried(script)[source]}"
    state = reference.facts.inputs.get(source)
    return f"{text}; {state.implied}" if state and state.implied else text


def _kind_of_source(source: str, tensor: Tensor, script: Script) -> str:
    """What to feed an input, for a program. docs/deploying.md lists the kinds."""
    if source in _carried(script):
        return "state"
    if source in _FED and script.decoding:
        return "decoding"
    if source in script.framed:
        return "frame"
    return "implied" if tensor.implied else "preprocessing"


def _layout(tensor: Tensor, is_input: bool) -> list[str]:
    """A name for each axis, outermost first: the task's, or else a usual one."""
    rank = len(tensor.dims)
    usual = ["features"] * rank
    if is_input and rank == 4 and {1, 3} & {tensor.dims[1], tensor.dims[3]}:
        if tensor.dims[1] in (1, 3) and tensor.axes[1] is None:
            usual[1:] = ["channels", "height", "width"]
        else:
            usual[1:] = ["height", "width", "channels"]
    elif tensor.decision.name in ("argmax", "ctc", "threshold"):
        usual = ["features", *["position"] * (rank - 1)]
        usual[tensor.class_axis or -1] = "classes"
    return [axis or name for axis, name in zip(tensor.axes, usual)]
