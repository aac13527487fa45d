"""`qualify package`: a model repository for Triton, from a bundle that verifies."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from qualify.cli.verify import verify
from qualify.errors import ConfigError
from qualify.portable.files import INTERFACE, read_signoff, sha256
from qualify.portable.replay.report import engine_file, engines_of
from qualify.report.gate import own_device

_TYPES = {"float32": "FP32", "float16": "FP16", "bfloat16": "BF16", "float64": "FP64"}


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
    interface, name = json.loads((bundle / INTERFACE).read_bytes()), Path(signoff["model"]).name
    folders = {
        part: repository / (f"{name}-{part}" if len(engines) > 1 else name) for part in engines
    }
    for folder in filter(Path.exists, folders.values()):
        raise ConfigError(f"{folder} exists, so nothing was written. Move it, or pass --out.")
    labels = [" ".join(label.splitlines()) for label in interface["labels"]]
    configs = {
        part: "\n".join(_config(folder.name, interface["parts"][part], bool(labels)))
        for part, folder in folders.items()
    }
    for part, folder in folders.items():
        source = engine or bundle / "device"
        (folder / "1").mkdir(parents=True)
        plan = shutil.copyfile(
            source / engine_file(part) if source.is_dir() else source, folder / "1/model.plan"
        )
        if sha256(plan) != engines[part]["sha256"]:
            shutil.rmtree(folder)
            raise ConfigError(f"{source} changed while it was being copied. Verify it again.")
        (folder / "config.pbtxt").write_text(configs[part] + "\n", encoding="utf-8")
        if labels:
            (folder / "labels.txt").write_text("\n".join(labels) + "\n", encoding="utf-8")
        shutil.copyfile(bundle / INTERFACE, folder / INTERFACE)
        print(f"wrote {folder}")
    if "loop" in interface:
        print(f"Triton serves single calls: your client runs the loop, as {INTERFACE} says.")
    version = next(iter(engines.values()))["tensorrt"]
    print(f"No server was run. It needs TensorRT {version}, on the GPU that the replay had.")
    return 0


def _config(name: str, part: Any, has_labels: bool) -> Iterator[str]:
    tensors = [*part["inputs"], *part["outputs"]]
    # Triton batches only along a first axis that every tensor has, from one row up.
    batched = all(tensor["shape"][:1] == ["batch"] for tensor in tensors)
    batched = batched and part["inputs"][0]["profile"]["min"][0] == 1
    yield f"name: {_quoted(name)}"
    yield 'platform: "tensorrt_plan"'
    yield f"max_batch_size: {part['inputs'][0]['profile']['max'][0] if batched else 0}"
    for side in ("input", "output"):
        for at, tensor in enumerate(part[f"{side}s"]):
            dims = [dim if isinstance(dim, int) else -1 for dim in tensor["shape"][batched:]]
            if not tensor["shape"]:
                fix = "Give it a batch axis, and run the suite and the replay again."
                raise ConfigError(f"{tensor['name']} is a scalar, which Triton refuses. {fix}")
            dtype = tensor["engine_dtype"]
            yield f"{side} {{"
            yield f"  name: {_quoted(tensor['name'])}"
            yield f"  data_type: TYPE_{_TYPES.get(dtype, dtype.upper())}"
            yield f"  dims: {dims or [1]}"
            if not dims:
                yield "  reshape: { shape: [] }"
            if side == "output" and has_labels and not at:
                yield '  label_filename: "labels.txt"'
            yield "}"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
