"""`qualify init`: a first entry, regression test and pipeline. It overwrites nothing."""

import os
import re
import shlex
from argparse import Namespace
from pathlib import Path

from qualify.cli import supplied_file
from qualify.cli.inference import Guess, adapter_task, guess
from qualify.cli.pipelines import install_source, write_pipeline
from qualify.cli.writing import addition, append, check_whole, create, ignore_reports, render
from qualify.cli.yolo_entry import guess_yolo
from qualify.config.entry import Entry
from qualify.config.keys import TASKS
from qualify.config.models_file import ModelsFile, check_name, read_toml
from qualify.config.toml_lines import toml
from qualify.errors import ConfigError
from qualify.graph.outline import Outline
from qualify.portable.files import is_lfs_pointer
from qualify.reference import training
from qualify.reference.checkpoint import base_revision, configuration_folder
from qualify.task import Axis
from qualify.tasks._module.saved import Kind, kind_of
from qualify.tasks._shared.tokenizer_check import VOCABULARY_FILES
from qualify.users_files import read_json

_FILE = Path("models.toml")


def init(args: Namespace) -> None:
    """Add the checkpoint to models.toml in the current folder, with a test and any pipeline."""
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

    # Some decoders cannot take a padded prompt, which only the loaded model shows.
    batches = Axis.of(entry.axes.get("batch", (1, 2))).high > 1 and entry.task != "text-generation"
    test = render(
        "regression.py", name=name, task=entry.task, form=_form(entry.task), batches=batches
    )
    if entry.has_model:
        create(Path("tests/regressions", f"test_{_identifier(name)}.py"), test)
    ignore_reports(Path())
    if args.ci:
        write_pipeline(args.ci, name, _extras(entry), source)
    print(f"\nNext: pytest -n auto --model {name}")


def _is_meant(entry: Entry, args: Namespace) -> bool:
    """Whether this existing entry is the one that the command line describes."""
    given = ((args.task, entry.task), (args.onnx, entry.onnx), (args.tokenizer, entry.tokenizer))
    source = entry.checkpoint or entry.onnx
    return source == args.checkpoint and all(new in (None, old) for new, old in given)


def _name(args: Namespace, known: dict[str, Entry]) -> str:
    """The name of the entry that has this checkpoint, or else one made from its path."""
    path = Path(args.checkpoint).resolve()
    if re.fullmatch(r"checkpoint-\d+", path.name):  # The step changes with every training run.
        path = path.parent
    stem = path.stem if path.is_file() else path.name
    own = re.sub(r"[^a-z0-9]+", "-", stem.lower()).strip("-")
    return next((name for name in known if _is_meant(known[name], args)), own or "model")


def _identifier(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "_", name.lower())


def _form(task: str) -> str:
    """What the task's samples are: a "text", a "file" or a "record"."""
    return TASKS[task].sample_form if task in TASKS else "record"


def _gate(task: str) -> str:
    """An example of a gate on a metric that fits the task, for a comment in the entry."""
    keys = TASKS[task].gates if task in TASKS else ()
    key = keys[0] if keys and "max_mae" not in keys else "min_accuracy"
    return f"{key} = {0.9 if key.startswith('min') else 0.1}"


def _add_entry(name: str, args: Namespace, inherits_target: bool) -> None:
    """Guess the entry from the checkpoint's files, check it, and append it to models.toml."""
    probe = Entry(name=name, file=_FILE.absolute())
    folder = configuration_folder(probe, args.checkpoint or ".")
    is_file = args.onnx and not Path(args.onnx).is_dir()
    outline = supplied_file.read_outline(Path(args.onnx)) if is_file else None
    saved_steps, best, _ = training.best_checkpoint(folder)
    if saved_steps and ":" not in (args.task or ""):
        command = shlex.join(["qualify", "init", os.path.join(args.checkpoint, best)])
        advice = training.advice_on_checkpoints(folder, args.checkpoint).replace("\n", "\n  ")
        raise ConfigError(f"{args.checkpoint} holds no model itself.\n  {advice}\n  Run: {command}")
    model = folder
    if base := training.base_model(folder, Path.cwd()):
        model = configuration_folder(probe, base, revision=base_revision(folder))
    if folder.is_file() and args.task in (None, "module", "yolo"):
        found = _for_one_file(folder, args, outline)
    else:
        found = guess(model, args.checkpoint, args.task, adapter_task(folder))
        if outline and "steps" not in found.axes:
            supplied_file.fit(found, outline)
    tokenizer, lacks = _tokenizer(args, probe, found.task, [folder, model])
    if lacks:
        found.notes.append(
            f'it has no tokenizer: add tokenizer = "a hub id or a folder" to {_FILE}'
        )
    values = vars(args) | {
        "tokenizer": tokenizer,
        "inherits": inherits_target,
        "gate": found.gate or _gate(found.task),
    }
    if not found.task:
        values |= {"checkpoint": None, "onnx": args.checkpoint}
    key = toml(name) if "." in name else name
    text = render("entry.toml", **values, key=key, found=found, form=_form(found.task))
    check_whole(_FILE.name, (_FILE.read_bytes() if _FILE.exists() else b"") + addition(_FILE, text))
    append(_FILE, text)
    print(f"entry   {name}: {found.task or 'no task'}, because {found.reason}")
    for note in found.notes:
        print(f"note    {note}")


def _for_one_file(file: Path, args: Namespace, outline: Outline | None) -> Guess:
    """The entry for a saved model or a lone ONNX file. Neither is loaded here."""
    if file.suffix.lower() == ".onnx":
        return _for_a_lone_file(file, args)
    kind = kind_of(file)
    if kind is Kind.WEIGHTS:
        raise _bare_weights(file, args.checkpoint)
    if args.task == "yolo" or (kind is Kind.ULTRALYTICS and not args.task):
        found = guess_yolo(file, args.onnx and Path(args.onnx), bool(args.samples))
    else:
        found = _for_a_module(kind, outline, bool(args.samples))
        found.options["network"] = args.checkpoint  # For other weights from --checkpoint.
    found.runs_code = True
    found.notes.append(
        "wrote trust_remote_code = true, since loading this file runs code from it. If you do not "
        "trust it, remove the entry before you run pytest"
    )
    return found


def _for_a_module(kind: Kind, outline: Outline | None, has_samples: bool) -> Guess:
    found = Guess("module", f"the file is {kind.value}")
    if outline:
        supplied_file.fit_module(found, outline)
        found.notes += _about_guessed_axes(found)
    if not has_samples:
        found.notes.append("inputs will be random. For real ones, set `samples` to .npz files")
    return found


def _for_a_lone_file(file: Path, args: Namespace) -> Guess:
    if args.onnx:
        raise ConfigError(f"{file.name} is an export, and so is --onnx. Give the model first.")
    found = Guess("", "there is no model to compare the file with")
    _, found.axes = supplied_file.dims_and_axes(supplied_file.read_outline(file))
    found.notes = _about_guessed_axes(found)
    found.notes.append(
        "the file is checked and built, but cannot qualify. For that, run: qualify init CHECKPOINT "
        f"--onnx {shlex.quote(args.checkpoint)}"
    )
    return found


def _about_guessed_axes(found: Guess) -> list[str]:
    names = " and ".join(found.axes)
    return [f"the file gives no range for {names}, so check `axes`"] if found.axes else []


def _bare_weights(file: Path, written: str) -> ConfigError:
    """The error for a file that holds no network, with what to do instead."""
    is_usual = file.stem in ("model", "pytorch_model", "config")
    if is_usual and (file.parent / "config.json").is_file():
        return ConfigError(f"{written} is part of a checkpoint. Give its folder.")
    if is_lfs_pointer(file):
        return ConfigError(f"{written} is a Git LFS pointer. Run `git lfs pull`.")
    return ConfigError(
        f"{written} holds no network. If it holds weights, load them in your own script, and add:\n"
        "\n"
        "  import qualify\n"
        '  qualify.check(model, inputs, name="NAME")  # inputs: a few batches, or a data loader\n'
        "\n"
        "Later weights can then be judged with: pytest --model NAME --checkpoint FILE"
    )


def _tokenizer(args: Namespace, probe: Entry, task: str, folders: list[Path]) -> tuple[str, bool]:
    """The entry's `tokenizer`, which may be empty, and whether one is needed but was not found."""

    def holds_one(folder: Path) -> bool:
        return any(any(folder.glob(p)) for p in (*VOCABULARY_FILES, "tokenizer/*.json"))

    if args.tokenizer:
        configuration_folder(probe, args.tokenizer, "tokenizer")
    if args.tokenizer or _form(task) != "text" or any(map(holds_one, folders)):
        return args.tokenizer or "", False
    above = Path(args.checkpoint).parent
    return (above.as_posix(), False) if holds_one(above) else ("", True)


def _extras(entry: Entry) -> list[str]:
    """What a pipeline must install for this entry."""
    folder = configuration_folder(entry, entry.checkpoint, revision=entry.revision)
    config = read_json(folder / "config.json")
    needs = {
        "laya": entry.task == "laya",
        "lora": (folder / "adapter_config.json").is_file(),
        "metrics": entry.gates.keys() - {"min_accuracy"},
        "parquet": entry.samples and entry.samples.path.lower().endswith(".parquet"),
        "ultralytics": entry.task == "yolo",
        "tensorrt": entry.provider == "tensorrt",
        "timm": "pretrained_cfg" in config
        or config.get("use_timm_backbone")
        or config.get("backbone"),
    }
    return [extra for extra, needed in needs.items() if needed]
