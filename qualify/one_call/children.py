"""The two steps of `qualify.check` that run in a new process: learning the axes, and pytest.

So the caller's model is never run, and the saved one is known to load without their script.
"""

import contextlib
import os
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from qualify.calls import Axes
from qualify.errors import brief, raise_if_the_machines_fault
from qualify.model_state import for_inference
from qualify.one_call.errors import CheckError
from qualify.one_call.selection import Selection
from qualify.portable.arrays import Arrays
from qualify.portable.children import Bounds, Child, ChildFailure, end_with_parent
from qualify.task import Axis
from qualify.tasks._module import saved
from qualify.tasks._module.arguments import Arguments
from qualify.tasks._module.layout import Layout
from qualify.tasks._module.learning import learn
from qualify.tasks._module.mixing import Mixer
from qualify.tasks._module.output_axes import output_axes
from qualify.tasks._module.recording import Recording
from qualify.tasks._module.running import Caller

_LEAST_LENGTH = 16  # A smaller size is most likely a number of channels.
_SIZES_TRIED = 3
_MOST_ROW_BYTES = 256 << 20
_BOUNDS = Bounds(seconds=24 * 3600)


@dataclass(frozen=True)
class Findings:
    """What the calls and the model showed."""

    layout: Layout = field(default_factory=lambda: Layout({}))
    axes: dict[str, Axis] = field(default_factory=dict)
    outputs: dict[str, Axes] = field(default_factory=dict)
    first_outputs: dict[str, tuple[str, tuple[int, ...]]] = field(default_factory=dict)
    rows: int = 0
    notes: list[str] = field(default_factory=list)
    widenable: tuple[int, int] | None = None  # The place and the size of a fixed dimension.
    load_error: str = ""
    call_error: str = ""


def in_a_child(name: str, work: Callable[..., Any], *arguments: Any, **variables: str) -> Any:
    """Call one of this module's functions in a new interpreter, and show what it prints."""
    with Child(name, _BOUNDS) as child:
        (child.folder / "job").write_bytes(pickle.dumps((work.__name__, arguments)))
        start = f"from {__name__} import do_job; do_job()"
        child.run([sys.executable, "-P", "-c", start, str(child.folder)], variables)
        shown, is_running = 0, True
        while is_running:
            is_running = child.is_running(wait_seconds=0.2)
            output = child.output.removesuffix("\ufffd")  # A letter may be half written.
            print(output[shown:], end="", flush=True)
            shown = len(output)
        try:
            child.wait()
        except ChildFailure as failure:
            raise CheckError(str(failure), [("", fact) for fact in failure.facts]) from None
        return pickle.loads((child.folder / "result").read_bytes())


def do_job() -> None:
    end_with_parent(os.dup(0))  # pytest replaces the standard input.
    folder = Path(sys.argv.pop())
    name, arguments = pickle.loads((folder / "job").read_bytes())
    (folder / "result").write_bytes(pickle.dumps(globals()[name](*arguments)))
    sys.stdout.flush()
    os._exit(0)


def run_pytest(project: Path, arguments: list[str]) -> int:
    import pytest

    os.chdir(project)
    return int(pytest.main(arguments))


def learn_and_save_rows(recording: Recording, calls: list[Arrays], paths: list[str]) -> Findings:
    """`paths` are where the model's own modules are imported from."""
    import torch

    from qualify.reference.quiet import quiet

    sys.path[:0] = paths
    with quiet(), open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
        try:
            is_script = saved.kind_of(recording.model_file) is saved.Kind.TORCHSCRIPT
            file = recording.model_file
            model = torch.jit.load(file, "cpu") if is_script else saved.load_pickle(file)
            caller = Caller(for_inference(model), recording.read_form())
        except Exception as error:
            return Findings(load_error=brief(error))
        try:
            return _learn(caller, calls, recording)
        except Exception as error:
            raise_if_the_machines_fault(error)
            return Findings(call_error=brief(error))


def _learn(caller: Caller, calls: list[Arrays], recording: Recording) -> Findings:
    first = {name: (str(a.dtype), a.shape) for name, a in caller.outputs(calls[0]).items()}
    learnt = learn(caller, calls)
    selection = Selection(_MOST_ROW_BYTES)
    for row in (row for call in learnt.calls for row in learnt.layout.rows_of(call)):
        selection.offer(Arguments((), row))
    rows = [kept.kwargs for kept in selection.calls]
    recording.rows_folder.mkdir()
    for number, row in enumerate(rows):
        np.savez(recording.rows_folder / f"{number:03}.npz", allow_pickle=False, **row)
    outputs = output_axes(caller, learnt.layout, learnt.axes, Mixer(rows, learnt.layout).row)
    widenable = _widenable_size(caller, learnt.calls[0], learnt.layout)
    notes = list(learnt.notes)
    return Findings(learnt.layout, learnt.axes, outputs, first, len(rows), notes, widenable)


def _widenable_size(caller: Caller, call: Arrays, layout: Layout) -> tuple[int, int] | None:
    """A fixed dimension that the model also runs at twice its size: its place, and its size."""
    fixed = {
        (at, dim)
        for dims in layout.dims.values()
        for at, dim in enumerate(dims)
        if isinstance(dim, int) and dim >= _LEAST_LENGTH
    }
    for at, size in sorted(fixed, key=lambda place: (-place[1], place[0]))[:_SIZES_TRIED]:
        names = [name for name, dims in layout.dims.items() if dims[at : at + 1] == [size]]
        doubled = {name: np.concatenate([call[name]] * 2, at) for name in names}
        if caller.outputs_if_it_runs(call | doubled) is not None:
            return at, size
    return None
