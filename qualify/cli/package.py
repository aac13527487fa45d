"""`qualify package`: a model repository for Triton, from a bundle that verifies."""

import hashlib
import json
import tempfile
from pathlib import Path

from qualify.cli.verify import verify
from qualify.errors import ConfigError
from qualify.handoff import triton
from qualify.portable.files import INTERFACE, read_signoff
from qualify.portable.replay.report import Engine, engine_file, engines_of
from qualify.portable.runners.tensorrt import without_metadata
from qualify.report.device_results import DeviceResult, jetpack_problem, results_for_bundle
from qualify.report.gate import HOW_TO_REPLAY, engine_problems
from qualify.report.stored import Signoff


def package(
    bundle: Path, repository: Path, require_device: bool, engine: Path | None, module: str | None
) -> int:
    """Write the engine of one module as a Triton model, and return the exit code."""
    if verify(bundle, require_device, engine, None, module):
        print("Nothing was written.")
        return 1
    signoff = read_signoff(bundle)
    if INTERFACE not in signoff["files"]:
        raise ConfigError(f"{bundle} has no {INTERFACE}. Run the suite and the replay again.")
    result = _signer(bundle, signoff, engine, module)
    engines = engines_of(result.report)
    name = Path(signoff["model"]).name
    names = {part: f"{name}-{part}" if len(engines) > 1 else name for part in engines}
    for folder in (repository / model for model in names.values()):
        if folder.exists():
            raise ConfigError(f"{folder} exists, so nothing was written. Move it, or pass --out.")
    try:
        repository.mkdir(parents=True, exist_ok=True)
        # A live server passes over a folder whose name starts with a dot.
        with tempfile.TemporaryDirectory(prefix=".qualify-", dir=repository) as staging:
            for part, own in names.items():
                _write_model(
                    Path(staging, own), bundle, engine or result.folder, part, engines[part]
                )
            _move_in([Path(staging, own) for own in names.values()], repository)
    except OSError as error:
        cause = f"{repository} cannot be written: {error.strerror}"
        raise ConfigError(f"{cause}. Nothing was added to it.") from None
    for own in names.values():
        print(f"wrote {repository / own}")
    if not all("tensors" in own for own in engines.values()):
        print("The replay recorded no tensors, so the config describes the ONNX file's.")
    if "loop" in json.loads((bundle / INTERFACE).read_bytes()):
        print(f"Triton serves single calls: your client runs the loop, as {INTERFACE} says.")
    version = next(iter(engines.values()))["tensorrt"]
    where = result.module or "the GPU that the replay had"
    print(f"No server was run. It needs TensorRT {version}, on {where}.")
    return 0


def _signer(
    bundle: Path, signoff: Signoff, engine: Path | None, module: str | None
) -> DeviceResult:
    """The one passing replay whose engine is meant."""
    fleet = [module] if module else signoff.get("modules")
    found = [
        result
        for result in results_for_bundle(bundle, signoff)
        if result.report["verdict"] == "qualified"
        and engines_of(result.report)
        and not jetpack_problem(signoff, result.report)
        and (not fleet or result.module in fleet)
        and not (engine and engine_problems(engine, result.report))
    ]
    choices = fleet or [result.module or "a machine of no known module" for result in found]
    if len(choices) > 1 and not engine:
        fix = f"Pass --module with one of: {', '.join(choices)}."
        raise ConfigError(f"{bundle} is for several modules, and an engine suits only one. {fix}")
    if not found:
        fix = f"With --runtime tensorrt, {HOW_TO_REPLAY}."
        raise ConfigError(f"{bundle} has no engine that a replay signed for its target. {fix}")
    return found[0]


def _write_model(folder: Path, bundle: Path, source: Path, part: str, signed: Engine) -> None:
    """Write one Triton model to `folder`. `source` is the engine's file, or its folder."""
    sheet = (bundle / INTERFACE).read_bytes()
    interface = json.loads(sheet)
    labels = [" ".join(label.splitlines()) for label in interface["labels"]]
    config = triton.config(folder.name, signed, interface["parts"][part], labels)
    engine = (source / engine_file(part) if source.is_dir() else source).read_bytes()
    if hashlib.sha256(engine).hexdigest() != signed["sha256"]:
        raise ConfigError(f"{source} changed after it was verified. Nothing was written.")
    (folder / "1").mkdir(parents=True)
    (folder / "1/model.plan").write_bytes(without_metadata(engine))
    (folder / "config.pbtxt").write_text(config, encoding="utf-8")
    (folder / INTERFACE).write_bytes(sheet)
    if labels:
        (folder / triton.LABELS).write_text("\n".join(labels) + "\n", encoding="utf-8")


def _move_in(folders: list[Path], repository: Path) -> None:
    """Move all these folders into the repository or, if that fails, none of them."""
    moved = []
    try:
        for folder in folders:
            folder.rename(repository / folder.name)
            moved.append(folder)
    except BaseException:
        for folder in moved:
            (repository / folder.name).rename(folder)
        raise
