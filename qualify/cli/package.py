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
from qualify.report.gate import own_device


def package(bundle: Path, repository: Path, require_device: bool, engine: Path | None) -> int:
    if verify(bundle, require_device, engine, None):
        print("Nothing was written.")
        return 1
    signoff = read_signoff(bundle)
    if INTERFACE not in signoff["files"]:
        raise ConfigError(f"{bundle} has no {INTERFACE}. Run the suite and the replay again.")
    device = own_device(bundle, signoff)
    engines = engines_of(device) if device and device["verdict"] == "qualified" else {}
    if not engines:
        fix = "Run `python3 replay.pyz --runtime tensorrt` on the Jetson, and copy device/ back."
        raise ConfigError(f"{bundle} has no engine that a replay signed. {fix}")
    name = Path(signoff["model"]).name
    names = {part: f"{name}-{part}" if len(engines) > 1 else name for part in engines}
    for folder in filter(Path.exists, (repository / own for own in names.values())):
        raise ConfigError(f"{folder} exists, so nothing was written. Move it, or pass --out.")
    try:
        repository.mkdir(parents=True, exist_ok=True)
        # A live server passes over a folder whose name starts with a dot.
        with tempfile.TemporaryDirectory(prefix=".qualify-", dir=repository) as staging:
            for part, own in names.items():
                _write_model(Path(staging, own), bundle, engine, part, engines[part])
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
    print(f"No server was run. It needs TensorRT {version}, on the GPU that the replay had.")
    return 0


def _write_model(folder: Path, bundle: Path, given: Path | None, part: str, signed: Engine) -> None:
    sheet = (bundle / INTERFACE).read_bytes()
    interface = json.loads(sheet)
    labels = [" ".join(label.splitlines()) for label in interface["labels"]]
    config = triton.config(folder.name, signed, interface["parts"][part], labels)
    source = given or bundle / "device"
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
    """All of them, or none."""
    moved = []
    try:
        for folder in folders:
            folder.rename(repository / folder.name)
            moved.append(folder)
    except BaseException:
        for folder in moved:
            (repository / folder.name).rename(folder)
        raise
