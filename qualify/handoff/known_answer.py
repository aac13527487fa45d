"""One input as a person has it, its tensors and PyTorch's outputs, to test a caller's own code."""

import re
import shlex
from itertools import islice, takewhile
from typing import Any

import numpy as np

from qualify.cases.case import Case
from qualify.cases.storage import from_data, to_data
from qualify.comparison import generation
from qualify.comparison.case_run import CaseRun
from qualify.comparison.comparator import Comparator
from qualify.comparison.criteria import build_of
from qualify.handoff.interface import engine_dtype
from qualify.handoff.tensor_files import raw, stored
from qualify.portable.arrays import Arrays
from qualify.portable.judge.scale import as_rows
from qualify.portable.runners.build import FIND_TRTEXEC
from qualify.portable.runners.script import Called
from qualify.reference.quiet import quiet
from qualify.reference.reference import Reference

FOLDER = "known_answer"


def known_case(reference: Reference) -> tuple[Case, dict[str, bytes]]:
    """The case of the known input, and that input's file by its name in the bundle.

    A task with no known input gets a generated case, and no file.
    """

    def compute() -> tuple[Any, Arrays]:
        with quiet():
            known = reference.model.task.known_input()
        if not known:
            return None, {}
        name, content, sample = known
        arrays: Arrays = {"file": np.frombuffer(content, np.uint8)}
        return [name, to_data(sample, arrays)], arrays

    data, arrays = reference.memo.arrays("known input", compute)
    if not data:
        return Case(reference.space.example(1, 8)), {}
    name, sample = data
    files = {f"{FOLDER}/{name}": arrays["file"].tobytes()}
    return Case(inputs=[from_data(sample, arrays)]), files


def known_answer(
    comparator: Comparator, case_run: CaseRun
) -> tuple[dict[str, Any], dict[str, bytes]]:
    """The known answer's entry in interface.json, and its files by their names in the bundle.

    Of a loop, the tensors are those of the first call.
    """
    reference = comparator.reference
    files: dict[str, bytes] = {}
    called = next(case_run.evaluator.calls(case_run.batch))
    declared = comparator.candidate.parts[called.binding.part].graph.inputs

    def saved(name: str, array: np.ndarray) -> dict[str, Any]:
        file = f"{FOLDER}/{len(files)}-{re.sub(r'[^A-Za-z0-9_.]', '_', name)}.bin"
        files[file] = raw(array)
        return stored(file, array)

    inputs = {
        name: saved(name, array.astype(engine_dtype(declared[name].dtype, reference)))
        for name, array in called.feed.items()
    }
    outputs = {}
    for task_name, name in called.binding.outputs.items():
        if task_name in case_run.evaluator.rules:
            wanted, limit = _expected(task_name, called, case_run)
            outputs[name] = saved(f"{name}.expected", wanted) | limit
    entry: dict[str, Any] = {"inputs": inputs, "outputs": outputs}
    entry["trtexec"] = _trtexec(comparator, called.binding.part, inputs)
    if case_run.evaluator.script.loops:
        entry["first_values"] = {
            state: saved(state, array) if array.any() else {"fill": 0, "shape": list(array.shape)}
            for state, array in _first_values(case_run).items()
        }
    if case_run.evaluator.script.decoding:
        entry |= _whole_text(comparator, case_run)
    return entry, files


def _trtexec(comparator: Comparator, part: str, inputs: dict[str, Any]) -> str:
    """Shell commands that run the known input on the replay's engine, or on one that they build."""
    build = build_of(comparator.candidate.parts[part], comparator.entry.engine)
    target = comparator.entry.profile
    shapes, loads = [], []
    for name, tensor in inputs.items():
        if tensor["shape"]:
            shapes.append(f"{name}:{'x'.join(map(str, tensor['shape']))}")
        if all(tensor["shape"]):  # An empty cache has nothing to load.
            loads.append(f"{name}:{tensor['file']}")
    words = [f"--shapes={','.join(shapes)}"] if build.profile else []
    words += [f"--loadInputs={','.join(loads)}", "--exportOutput=outputs.json"]
    built = shlex.quote(f"{part}.engine")
    return "\n".join(
        [
            f'engine=device/"${{module:+$module/}}"{built}',  # A fleet has a folder for each.
            f'test -f "$engine" || engine={built}',
            f'test -f "$engine" || {build.trtexec(target.tensorrt if target else "")}',
            f'{FIND_TRTEXEC} trtexec --loadEngine="$engine" {shlex.join(words)}',
        ]
    )


def _first_values(case_run: CaseRun) -> Arrays:
    """Each state that a call reads before any call has written it."""
    script = case_run.evaluator.script
    unwritten = {state for binding in script.bindings for state in binding.carried}
    first_values: Arrays = {}
    for called in islice(case_run.evaluator.calls(case_run.batch), len(script.bindings)):
        for task_name, file_name in called.binding.inputs.items():
            if task_name in unwritten:
                first_values.setdefault(task_name, np.asarray(called.feed[file_name]))
        unwritten -= called.binding.carried.keys()
    return first_values


def _whole_text(comparator: Comparator, case_run: CaseRun) -> dict[str, Any]:
    """What PyTorch's `generate()` writes. A rounded file may leave it at a near tie."""
    tokens = generation.pytorch_tokens(case_run.batch)[0]
    by_file = generation.file_tokens(comparator, case_run.batch)[0]
    matched = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(tokens, by_file)))
    (text,) = comparator.reference.text_of([tokens])
    return {"tokens": tokens, "text": text, "tokens_matched_on_host": matched}


def _expected(name: str, called: Called, case_run: CaseRun) -> tuple[np.ndarray, dict[str, Any]]:
    """PyTorch's value of an output at the first call, and how far from it a result may be."""
    script, rule = case_run.evaluator.script, case_run.evaluator.rules[name]
    wanted, limit = case_run.expectation.outputs[name], case_run.expectation.limits[name]
    if rule.stepped:
        # A step's output that has only a batch axis was given a second one to be judged.
        wanted = wanted[:, 0, 0] if called.outputs[name].ndim == 1 else wanted[:, 0]
    rows = as_rows(wanted)
    if name in called.binding.unbatched:
        wanted = np.asarray(wanted[0])
    allowance: dict[str, Any] = {"why": limit.why}
    if limit.row is not None:
        size = float(np.sqrt(np.mean(np.square(rows, dtype=float))))
        allowance["most_rms_error"] = limit.row * size
    elif rows.size:
        scales = rule.sizes.scales(rows, np.isfinite(rows))
        allowance["most_error"] = float(
            np.max(limit.tolerance(scales), where=np.isfinite(rows), initial=0)
        )
    if rule.stepped and script.decoding:
        allowance["compare"] = "the last position's values, less their largest"
    return wanted, allowance
