"""`qualify init`: a first entry, regression test and pipeline. It overwrites nothing."""

import os
import re
import shlex
import tempfile
from argparse import Namespace
from pathlib import Path

from qualify.cli import supplied_file
from qualify.cli.inference import Guess, adapter_task, guess
from qualify.cli.pipelines import install_source, write_pipeline
from qualify.cli.supplied_file import Port
from qualify.cli.writing import addition, append, create, render
from qualify.config.entry import Entry
from qualify.config.keys import TASKS
from qualify.config.models_file import ModelsFile, check_name, read_toml
from qualify.config.text_files import encoding_of
from qualify.config.toml_lines import toml
from qualify.errors import ConfigError
from qualify.graph.outline import Outline
from qualify.reference import training
from qualify.reference.checkpoint import base_revision, configuration_folder
from qualify.task import Axis
from qualify.tasks._shared.tokenizer_check import VOCABULARY_FILES
from qualify.users_files import read_json

_FILE = Path("models.toml")


def init(args: Namespace) -> None:
    existing = read_toml(_FILE) if _FILE.exists() else {}
    entries = ModelsFile(_FILE.absolute()) if existing.get("models") else None
    known = {name: entries.entry(name) for name in entries.models} if entries else {}
    known = {entry.family or name: entry for name, entry in known.items()}
    name = args.name or _name(args, known)
    check_name(name, known, "--name")
    source = install_source(args.install_from) if args.ci else ""
    if name not in known:
        _add_entry(name, args, "target" in existing.get("defaults", {}))
    elif _is_meant(known[name], args):
        print(f"kept    {_FILE}: it already has {name}")
    else:
        raise ConfigError(f"{_FILE} already has another model called {name!r}. Pass --name.")
    entry = known.get(name) or ModelsFile(_FILE.absolute()).entry(name)

    batches = Axis.of(entry.axes.get("batch", (1, 2))).high > 1
    test = render(
        "regression.py", name=name, task=entry.task, form=_form(entry.task), batches=batches
    )
    create(Path("tests/regressions", f"test_{_identifier(name)}.py"), test)
    ignore = Path(".gitignore")
    rules = ignore.read_text(encoding_of(ignore), "replace").split() if ignore.exists() else []
    if "reports" not in {rule.removesuffix("*").strip("/") for rule in rules}:
        append(ignore, "/reports/\n")
    if args.ci:
        write_pipeline(args.ci, name, _extras(entry), source)
    unfilled = entry.task == f"{_module(name)}:Model" and name not in known
    first = f"fill in network() in {_module(name)}.py, then run " * unfilled
    print(f"\nNext: {first}pytest -n auto --model {name}")


def _is_meant(entry: Entry, args: Namespace) -> bool:
    given = ((args.task, entry.task), (args.onnx, entry.onnx), (args.tokenizer, entry.tokenizer))
    return entry.checkpoint == args.checkpoint and all(new in (None, old) for new, old in given)


def _name(args: Namespace, known: dict[str, Entry]) -> str:
    path = Path(args.checkpoint).resolve()
    if re.fullmatch(r"checkpoint-\d+", path.name):  # The step changes with every training run.
        path = path.parent
    stem = path.stem if path.is_file() else path.name
    own = re.sub(r"[^a-z0-9]+", "-", stem.lower()).strip("-")
    return next((name for name in known if _is_meant(known[name], args)), own or "model")


def _identifier(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "_", name.lower())


def _module(name: str) -> str:
    return f"task_{_identifier(name)}"


def _form(task: str) -> str:
    return TASKS[task].sample_form if task in TASKS else "record"


def _gate(task: str) -> str:
    keys = TASKS[task].gates if task in TASKS else ()
    key = keys[0] if keys and "max_mae" not in keys else "min_accuracy"
    return f"{key} = {0.9 if key.startswith('min') else 0.1}"


def _add_entry(name: str, args: Namespace, inherits_target: bool) -> None:
    probe = Entry(name=name, file=_FILE.absolute())
    folder = configuration_folder(probe, args.checkpoint or ".")
    is_file = args.onnx and not Path(args.onnx).is_dir()
    outline = supplied_file.read_outline(Path(args.onnx)) if is_file else None
    steps, best, _ = training.best_step(folder)
    if steps and ":" not in (args.task or ""):
        command = shlex.join(["qualify", "init", os.path.join(args.checkpoint, best)])
        advice = training.choose_a_step(folder, args.checkpoint).replace("\n", "\n  ")
        raise ConfigError(f"{args.checkpoint} holds no model itself.\n  {advice}\n  Run: {command}")
    model = folder
    if base := training.base_model(folder, Path.cwd()):
        model = configuration_folder(probe, base, revision=base_revision(folder))
    if bare := folder.is_file() and not args.task:
        found = _for_bare_weights(name, folder, args.checkpoint)
    else:
        found = guess(model, args.checkpoint, args.task, adapter_task(folder))
    if outline and "steps" not in found.axes:
        supplied_file.fit(found, outline)
    tokenizer, lacks = _tokenizer(args, probe, found.task, [folder, model])
    values = vars(args) | {
        "tokenizer": tokenizer,
        "inherits": inherits_target,
        "gate": _gate(found.task),
    }
    key = toml(name) if "." in name else name
    text = render("entry.toml", **values, key=key, found=found, form=_form(found.task))
    _check_with(text)
    append(_FILE, text)
    print(f"entry   {name}: {found.task}, because {found.reason}")
    if lacks:
        print(f'note    it has no tokenizer: add tokenizer = "a hub id or a folder" to {_FILE}')
    if bare:
        create(Path(f"{_module(name)}.py"), _task_source(name, folder, outline))


def _for_bare_weights(name: str, file: Path, written: str) -> Guess:
    if file.suffix.lower() == ".onnx":
        raise ConfigError(
            f"{written} is an export. Give its checkpoint, and this file with --onnx."
        )
    is_usual = file.stem in ("model", "pytorch_model", "config")
    if is_usual and (file.parent / "config.json").is_file():
        raise ConfigError(f"{written} is part of a checkpoint. Give its folder.")
    return Guess(f"{_module(name)}:Model", "the file holds weights, but not the network's code")


def _tokenizer(args: Namespace, probe: Entry, task: str, folders: list[Path]) -> tuple[str, bool]:
    """The key's value, and whether one is needed and was not found."""

    def holds_one(folder: Path) -> bool:
        return any(any(folder.glob(p)) for p in (*VOCABULARY_FILES, "tokenizer/*.json"))

    if args.tokenizer:
        configuration_folder(probe, args.tokenizer, "tokenizer")
    if args.tokenizer or _form(task) != "text" or any(map(holds_one, folders)):
        return args.tokenizer or "", False
    above = Path(args.checkpoint).parent
    return (above.as_posix(), False) if holds_one(above) else ("", True)


def _task_source(name: str, weights: Path, outline: Outline | None) -> str:
    inputs = {"image": Port(("batch",), "[3, 224, 224]", "float32")}
    outputs = {"logits": Port(("batch",), "", "float32")}
    if outline:
        inputs, outputs = map(supplied_file.ports, (outline.inputs, outline.outputs))
    ranged = dict.fromkeys(axis for port in inputs.values() for axis in port.axes[1:] if axis)
    values = {"inputs": inputs, "outputs": outputs, "ranged": ranged, "module": _module(name)}
    return render("task.py", **values, name=name, safetensors=weights.suffix == ".safetensors")


def _extras(entry: Entry) -> list[str]:
    """What a pipeline must install for this entry."""
    folder = configuration_folder(entry, entry.checkpoint, revision=entry.revision)
    config = read_json(folder / "config.json")
    needs = {
        "laya": entry.task == "laya",
        "lora": (folder / "adapter_config.json").is_file(),
        "metrics": entry.gates.keys() - {"min_accuracy"},
        "parquet": entry.samples and entry.samples.path.lower().endswith(".parquet"),
        "tensorrt": entry.provider == "tensorrt",
        "timm": "pretrained_cfg" in config
        or config.get("use_timm_backbone")
        or config.get("backbone"),
    }
    return [extra for extra, needed in needs.items() if needed]


def _check_with(text: str) -> None:
    """Try the longer file elsewhere first, so that a bad option changes nothing."""
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch, _FILE.name)
        copy.write_bytes((_FILE.read_bytes() if _FILE.exists() else b"") + addition(_FILE, text))
        try:
            ModelsFile(copy)
        except ConfigError as error:
            problem = str(error).replace(str(copy), _FILE.name)
            raise ConfigError(f"nothing was written. {problem}") from None
