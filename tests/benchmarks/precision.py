"""qualify's FP16 and INT8 files beside ModelOpt's, by one suite and one builder.

python tests/benchmarks/precision.py [--modelopt PYTHON] [--photographs FOLDER] [NAME ...]

PYTHON is that of an environment with nvidia-modelopt[onnx]. Run it on an idle machine.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from measuring import measure
from PIL import Image

HERE = Path(__file__).resolve().parent
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MODERNBERT = ("answerdotai/ModernBERT-base", "text-classification")
MODELS = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", "sentence-embedding", "int8"),
    "sst2": (SST2, "text-classification", "int8"),
    "resnet": ("microsoft/resnet-50", "image-classification", "int8"),
    "wav2vec2": ("facebook/wav2vec2-base-960h", "ctc", "fp16"),
    "modernbert": (*MODERNBERT, "fp16"),
}
CROPS = 120


def crops(photographs, folder, seed):
    rng = np.random.default_rng(seed)
    pictures = [Image.open(path).convert("RGB") for path in sorted(photographs.iterdir())]
    folder.mkdir()
    for at in range(CROPS):
        picture = pictures[at % len(pictures)]
        side = int(min(picture.size) * rng.uniform(0.4, 1))
        left, top = (rng.integers(size - side + 1) for size in picture.size)
        picture.crop((left, top, left + side, top + side)).save(folder / f"{at}.jpg")
    return str(folder)


def entries(root, name, photographs):
    checkpoint, task, precision = MODELS[name]
    keys = {"checkpoint": checkpoint, "task": task, "target": "jetpack-6.2", "runtime": "tensorrt"}
    keys |= {"untrained": ["classifier.*"] * (checkpoint == MODERNBERT[0]), "axes.batch": [1, 4]}
    tables = {"defaults": keys, "models.full": {}, "models.qualify": {"precision": precision}}
    tables["models.modelopt"] = {"onnx": "modelopt.onnx"}
    if "image" in task:
        keys["samples"], again = (crops(photographs, root / f"draw{n}", n) for n in range(2))
        tables["models.other-draw"] = {"precision": precision, "samples": again}
    elif precision == "int8":
        keys |= {"samples": str(HERE.parents[1] / "samples/reviews.txt"), "axes.sequence": [2, 128]}
    return "\n".join(
        line
        for title, table in tables.items()
        for line in (f"[{title}]", *(f"{key} = {json.dumps(v)}" for key, v in table.items()))
    )


def compare(root, name, args):
    (root / "models.toml").write_text(entries(root, name, args.photographs))
    env = os.environ | {"QUALIFY_CACHE": str(root / ".cache")}

    def run(model, *options, cold=False):
        if cold:
            shutil.rmtree(root / ".cache", ignore_errors=True)
        command = [sys.executable, "-m", "pytest", "--model", model, *options]
        seconds = measure(f"{name}, {model}", command, root, env, must_pass=False).seconds
        found = json.loads((root / "reports" / model / "signoff.json").read_text())
        built, shares = found.get("engine_build", {}), found.get("multiply_adds", {}).get("shares")
        print(f"  {found['verdict']} {found['reasons'][:1]}; samples {found['sample_agreement']}")
        print(f"  {shares}, {built.get('plan')}, {built.get('engine_bytes', 0) / 1e6:.0f} MB")
        if half := built.get("in_fp16"):
            print(f"  in FP16: {half['plan']}, {half['engine_bytes'] / 1e6:.0f} MB", flush=True)
        return seconds

    full = run("full", cold=True)
    print(f"  {run('qualify', cold=True) / full:.2f} x the FP32 run, both cold", flush=True)
    if "other-draw" in (root / "models.toml").read_text():
        run("other-draw")
    if args.modelopt and MODELS[name][2] == "int8":
        method = "entropy" if name == "resnet" else "max"
        script = [HERE / "modelopt_file.py", root / "reports/full", root / "modelopt.onnx", method]
        subprocess.run([args.modelopt, *script], check=True, capture_output=True)
        run("modelopt", "-k", "argmax_on_samples or engine_builds or precision")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"among {', '.join(MODELS)}")
    parser.add_argument("--modelopt", metavar="PYTHON")
    parser.add_argument("--photographs", type=Path, help="a folder of them, for resnet")
    args = parser.parse_args()
    for name in args.names or [name for name in MODELS if args.photographs or name != "resnet"]:
        with tempfile.TemporaryDirectory() as scratch:
            compare(Path(scratch), name, args)
