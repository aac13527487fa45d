"""One input as a person has it, its tensors and PyTorch's outputs, to test a caller's own code."""

import re
import shlex
from typing import Any

import numpy as np

from qualify.bench.trial import Trial
from qualify.cases.case import Case
from qualify.cases.storage import from_data, to_data
from qualify.handoff.interface import engine_dtype
from qualify.portable.arrays import Arrays
from qualify.portable.judge.scale import as_rows
from qualify.portable.runners.script import Called
from qualify.reference.quiet import quiet
from qualify.reference.reference import Reference

FOLDER = "known_answer"


def known_case(reference: Reference) -> tuple[Case, dict[str, bytes]]:
    """And the file that holds its input. A task with no such input gets a generated one."""

    def compute() -> tuple[Any, Arrays]:
        with quiet():
            found = reference.model.task.known_input()
        arrays: Arrays = {"file": np.frombuffer(found[1], np.uint8)} if found else {}
        return found and [found[0], to_data(found[2], arrays)], arrays

    data, arrays = reference.memo.arrays("known input", compute)
    if not data:
        return Case(reference.space.example(1, 8)), {}
    files = {f"{FOLDER}/{data[0]}": arrays["file"].tobytes()}
    return Case(inputs=[from_data(data[1], arrays)]), files


def known_answer(
    reference: Reference, trial: Trial, dtypes: dict[str, str]
) -> tuple[dict[str, Any], dict[str, bytes]]:
    """Its entry in interface.json, and its files. Of a loop it is the first call.

    `dtypes` are those of the file's inputs.
    """
    called, files = next(trial.question.calls(trial.batch)), dict[str, bytes]()

    def saved(name: str, array: np.ndarray) -> dict[str, Any]:
        file = f"{FOLDER}/{len(files)}-{re.sub(r'[^A-Za-z0-9_.]', '_', name)}.bin"
        files[file] = array.astype(array.dtype.newbyteorder("<")).tobytes()
        return {"file": file, "dtype": str(array.dtype), "shape": list(array.shape)}

    inputs = {
        name: saved(name, array.astype(engine_dtype(dtypes[name], reference)))
        for name, array in called.feed.items()
    }
    outputs = {}
    for ours, name in called.binding.outputs.items():
        if ours in trial.question.rules:
            wanted, limit = _expected(ours, called, trial)
            outputs[name] = saved(f"{name}.expected", wanted) | limit
    ranged = any(low < high for low, high in reference.space.ranges.values())
    shapes = (
        f"{n}:{'x'.join(map(str, own['shape']))}" for n, own in inputs.items() if own["shape"]
    )
    loads = (f"{name}:{own['file']}" for name, own in inputs.items() if files[own["file"]])
    words = ["trtexec", f"--loadEngine=device/{called.binding.part}.engine"]
    words += [f"--shapes={','.join(shapes)}"] * ranged
    words += [f"--loadInputs={','.join(loads)}", "--exportOutput=outputs.json"]
    return {"inputs": inputs, "outputs": outputs, "trtexec": shlex.join(words)}, files


def _expected(name: str, called: Called, trial: Trial) -> tuple[np.ndarray, dict[str, Any]]:
    script, rule = trial.question.script, trial.question.rules[name]
    wanted, limit = trial.expectation.outputs[name], trial.expectation.limits[name]
    if rule.stepped:
        # A step's output that has only a batch axis was given a second one to be judged.
        wanted = wanted[:, 0, 0] if called.outputs[name].ndim == 1 else wanted[:, 0]
    rows = as_rows(wanted)
    told: dict[str, Any] = {"why": limit.why}
    if limit.row is not None:
        size = float(np.sqrt(np.mean(np.square(rows, dtype=float))))
        told["most_rms_error"] = limit.row * size
    elif rows.size:
        scales = rule.sizes.scales(rows, np.isfinite(rows))
        told["most_error"] = float(
            np.max(limit.tolerance(scales), where=np.isfinite(rows), initial=0)
        )
    if rule.stepped and script.decoding:
        told["compare"] = "the last position's values, less their largest"
    return wanted, told
