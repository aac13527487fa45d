"""`qualify.check`: saves a model and its calls, writes their entry, and has pytest judge it."""

import inspect
import os
import pickle
import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qualify.cache.usage import is_installed
from qualify.cli.writing import ignore_reports
from qualify.config.keys import DEFAULT_TARGET, EntryKeys
from qualify.config.models_file import ModelsFile, check_name
from qualify.config.validation import validate
from qualify.errors import ConfigError, brief
from qualify.one_call.children import Findings, in_a_child, learn_and_save_rows, run_pytest
from qualify.one_call.entry_text import EntryInFile, Table, entry_text
from qualify.one_call.errors import CheckError
from qualify.one_call.inputs import Calls, is_label, read_calls, refused
from qualify.one_call.summary import summary
from qualify.plugin.project_root import CALLING_SCRIPT, RUNNING_MODELS, nearest_models_file
from qualify.portable.files import BundleError, read_signoff
from qualify.task import Axis
from qualify.tasks._module.arguments import signature_of
from qualify.tasks._module.layout import Layout
from qualify.tasks._module.recording import Recording
from qualify.tasks._module.saved import unwrapped

_FOLDER = "recorded"
_VERDICTS = ("rejected", "incomplete", "qualified")  # From the worst.
_PATH_KEYS = ("onnx", "samples", "calibration", "baseline")


@dataclass(frozen=True)
class CheckResult:
    """What `qualify.check` found. It is true only if the verdict is `qualified`.

    Attributes:
        verdict: "qualified", "rejected" or "incomplete". Of several precisions, the worst.
        bundle: The folder with the file, the sign-off and the page. Of several, the first.
        reasons: Why the verdict is not "qualified".
        verdicts: The verdict of each model that the entry makes, by its name.
    """

    verdict: str
    bundle: Path
    reasons: list[str]
    verdicts: dict[str, str]

    def __bool__(self) -> bool:
        return self.verdict == "qualified"


def check(model: Any, inputs: Iterable[Any], name: str | None = None, **keys: Any) -> CheckResult:
    """Qualify a model's export on inputs like these. `pytest --model NAME` then repeats that.

    The model and the calls are saved in recorded/NAME beside models.toml, which is the nearest
    one from the working folder, or a new one in it. The model itself is neither run nor changed.

    Args:
        model: A `torch.nn.Module`, on any device and in any mode.
        inputs: Its calls. Each is a tensor, a tuple of arguments or a dict of keywords.
        name: The entry's name. The default is that of the model's class, in lower case.
        **keys: Any keys of an entry, such as `precision`, `onnx`, `target` and `axes`.

    Returns:
        The verdict and the bundle. A file that is rejected raises nothing.

    Raises:
        CheckError: The model, the inputs or the keys cannot be used.
    """
    model = _module(model)
    name = type(model).__name__.lower().strip("_") if name is None else name
    file = nearest_models_file(Path.cwd()) or Path.cwd() / "models.toml"
    _require_no_outer_run(file, name)
    try:
        _save(model, inputs, name, keys, file)
        return _judge(name, file)
    except (ConfigError, BundleError, OSError) as mistake:
        raise CheckError(str(mistake)) from None


def _module(model: Any) -> Any:
    import torch

    if not isinstance(model, torch.nn.Module):
        fix = "Give the torch.nn.Module. For a saved one, run: qualify init FILE"
        raise CheckError(f"`model` is a {type(model).__name__}", [("fix", fix)])
    return unwrapped(model)


def _require_no_outer_run(file: Path, name: str) -> None:
    """That run holds the entry's bundle, so this one would wait for it for ever."""
    if f"{file}:{name}" in os.environ.get(RUNNING_MODELS, "").splitlines():
        raise RuntimeError(
            f"qualify.check was called by the pytest run that qualifies {name}. Call it from a "
            'script, under `if __name__ == "__main__":`.'
        )


def _save(model: Any, inputs: Any, name: str, given: Mapping[str, Any], file: Path) -> None:
    """Write the recording and the entry. Nothing changes unless both are sound."""
    check_name(str(name), (), "name")
    recording = Recording(file.parent / _FOLDER / name)
    entry = EntryInFile(file, name, recording)
    keys = _entry_keys(given, entry, file, name)
    entry.require_room_for(keys)
    signature = signature_of(model)
    calls = read_calls(inputs, signature)
    folders = _import_folders(file.parent)

    with tempfile.TemporaryDirectory(prefix=".qualify-", dir=file.parent) as scratch:
        staged = Recording(Path(scratch, "new"))
        found = _stage(staged, model, calls, signature, [file.parent, *folders])
        entry.require_fit(found.layout.dims)
        table = _table(entry, recording, found, folders, keys)
        text = recording.entry_text if entry.is_edited else entry_text(name, table)
        content = None if entry.is_edited else entry.bytes_with(text)
        staged.write_notes(text)
        recording.folder.parent.mkdir(exist_ok=True)
        if recording.folder.exists():
            shutil.move(recording.folder, Path(scratch, "old"))
        shutil.move(staged.folder, recording.folder)
        if content:
            entry.write(content)

    if entry.table and entry.is_edited:
        table = entry.table
    print(*summary(name, calls, found, table), sep="\n")
    print(f"saved   {os.path.relpath(recording.folder)}: the model and its inputs")
    if entry.is_edited:
        print(f"kept    {os.path.relpath(file)}: you edited {name}, so it runs as you wrote it")
    else:
        print(f"wrote   {os.path.relpath(file)}: repeat this run with `pytest --model {name}`")
    ignore_reports(file.parent)


def _entry_keys(given: Mapping[str, Any], entry: EntryInFile, file: Path, name: str) -> Table:
    """The keywords as TOML holds them, with paths from models.toml instead of from here."""
    for key in given.keys() & {"checkpoint", "task", "trust_remote_code", "revision", "extends"}:
        raise CheckError(f"`{key}` does not apply to a model that is passed in. Leave it out.")
    keys = {key: _as_toml(value) for key, value in given.items() if value is not None}
    for key in _PATH_KEYS:
        if isinstance(keys.get(key), str):
            keys[key] = entry.relative(Path(keys[key]).expanduser())
    validate(keys, EntryKeys, Path(file.name), ("models", name))
    if "onnx" in keys and not (file.parent / keys["onnx"]).is_file():
        raise CheckError(f"onnx: {given['onnx']} is not a file. Give the .onnx file.")
    return keys


def _as_toml(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _as_toml(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_toml, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _import_folders(project: Path) -> list[Path]:
    """The folders on `sys.path`, besides the project's, from which the user's code has come."""
    known = (sysconfig.get_path("stdlib"), f"{Path(__file__).parents[1]}{os.sep}")
    used: set[Path] = set()
    for name, module in sys.modules.copy().items():
        file = getattr(module, "__dict__", {}).get("__file__")
        if not isinstance(file, str) or name.startswith("__"):
            continue
        if not (is_installed(file) or file.startswith(known)):
            is_package = Path(file).stem == "__init__"
            used.update(Path(file).resolve().parents[name.count(".") + is_package :][:1])
    folders = dict.fromkeys(Path(folder).resolve() for folder in sys.path)
    return [folder for folder in folders if folder in used and folder != project.resolve()]


def _stage(
    staged: Recording, model: Any, calls: Calls, signature: inspect.Signature, folders: list[Path]
) -> Findings:
    """Save the model and its rows in a new recording, and learn from them."""
    staged.folder.mkdir()
    try:
        staged.write_model(model)
        staged.write_form(calls.form)
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
        fix = "Delete what it holds that is not part of the network, such as a logger or a trainer."
        facts = [("error", brief(error)), ("fix", fix)]
        raise CheckError("the model cannot be saved", facts) from None
    paths = list(map(str, folders))
    found: Findings = in_a_child("Learning", learn_and_save_rows, staged, calls.arrays, paths)
    if found.load_error:
        facts = [("error", found.load_error)]
        raise CheckError("the saved model does not load in a new process", facts)
    if found.call_error:
        raise refused(1, calls.first, signature, found.call_error)
    parameters = signature.parameters
    optional = [name for name, arg in parameters.items() if arg.default is not arg.empty]
    labels = [name for name in calls.form.slots if is_label(name) and name in optional]
    if labels and any(shape == () for _, shape in found.first_outputs.values()):
        raise refused(1, calls.first, signature, f"given {labels[0]}, the model computes a loss")
    return found


def _table(
    entry: EntryInFile,
    recording: Recording,
    found: Findings,
    folders: list[Path],
    keys: Table,
) -> Table:
    """The entry: what was learnt, under the caller's keywords."""
    written = keys.get("options", {})
    options: Table = {"recording": entry.relative(recording.folder)}
    if folders:
        options["import_from"] = list(map(entry.relative, folders))
    options |= written | {"inputs": dict(found.layout.dims) | written.get("inputs", {})}
    free_axes = Layout(options["inputs"]).free_axes
    axes = {name: _written(axis) for name, axis in found.axes.items() if name in free_axes}
    table: Table = {
        "checkpoint": entry.relative(recording.model_file),
        "task": "module",
        "trust_remote_code": True,
        "samples": entry.relative(recording.rows_folder),
        "options": options,
        "axes": axes | keys.get("axes", {}),
    }
    usual = {"target": DEFAULT_TARGET, "runtime": "tensorrt"}
    table |= {key: value for key, value in usual.items() if key not in entry.defaults}
    table |= {key: value for key, value in keys.items() if key not in ("options", "axes")}
    return {key: value for key, value in table.items() if value != {}}


def _written(axis: Axis) -> Any:
    if axis.step == 1:
        return [axis.low, axis.high]
    return {"min": axis.low, "max": axis.high, "step": axis.step}


def _judge(name: str, file: Path) -> CheckResult:
    script = getattr(sys.modules["__main__"], "__file__", None) or "-"
    variables = {CALLING_SCRIPT: os.path.abspath(script)}
    # The child imports qualify before pytest does, which pytest would warn of.
    arguments = [f"--model={name}", "-q", "-Wignore::pytest.PytestAssertRewriteWarning"]
    status = in_a_child("pytest", run_pytest, file.parent, arguments, **variables)
    if status > 2:
        raise CheckError(f"pytest stopped with status {status}, for the reason above")

    models = ModelsFile(file).select([name])
    bundles = [file.parent / "reports" / model for model in models]
    signoffs = list(map(read_signoff, bundles))
    verdicts = {model: signoff["verdict"] for model, signoff in zip(models, signoffs)}
    reasons = [reason for signoff in signoffs for reason in signoff["reasons"]]
    verdict = min(verdicts.values(), key=_VERDICTS.index)
    if status and verdict == "qualified":
        verdict, reasons = "incomplete", [f"pytest exited with status {status}"]
    return CheckResult(verdict, bundles[0], reasons, verdicts)
