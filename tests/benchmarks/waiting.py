"""Where people wait longest: on a busy machine, for FP16, and for a rejection.

python tests/benchmarks/waiting.py [busy] [fp16] [rejected]. Run it on an idle machine.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measuring import measure

TUTORIAL = Path(__file__).parents[2] / "docs/tutorial.md"
PYTEST = [sys.executable, "-m", "pytest", "-n", "auto"]


def start(root, checkpoint):
    """Write the entry `m`, and return the environment for its runs."""
    command = [sys.executable, "-m", "qualify", "init", checkpoint, "--name=m"]
    subprocess.run(command, cwd=root, check=True, capture_output=True)
    return os.environ | {"QUALIFY_CACHE": str(root / ".cache")}


def cold(label, root, env):
    for folder in (".cache", "reports"):
        shutil.rmtree(root / folder, ignore_errors=True)
    return measure(label, PYTEST, root, env).seconds


def busy(root):
    env = start(root, "sentence-transformers/all-MiniLM-L6-v2")
    quiet = cold("MiniLM, quiet", root, env)
    others = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(2)]
    try:
        return "beside two busy processes / quiet", cold("MiniLM, busy", root, env) / quiet
    finally:
        for process in others:
            process.kill()


def fp16(root):
    env = start(root, "openai/whisper-tiny")
    full = cold("whisper-tiny, FP32", root, env)
    with open(root / "models.toml", "a") as file:
        print('precision = "fp16"', file=file)
    return "FP16 / FP32", cold("whisper-tiny, FP16", root, env) / full


def rejected(root):
    page = TUTORIAL.read_text()
    for name, language in (("export.py", "py"), ("models.toml", "toml")):
        (root / name).write_text(re.search(rf"```{language}\n(.*?)```", page, re.S)[1])
    subprocess.run([sys.executable, "export.py"], cwd=root, check=True, capture_output=True)
    env = os.environ | {"QUALIFY_CACHE": str(root / ".cache")}
    started, seen = time.perf_counter(), {}
    command = [*PYTEST, "--onnx=sst2.onnx"]
    with subprocess.Popen(command, cwd=root, env=env, stdout=subprocess.PIPE, text=True) as run:
        for line in run.stdout:
            for sign in ("a case failed", "  rerun "):
                if sign in line:
                    seen.setdefault(sign, time.perf_counter() - started)
    found, shown = seen.values()
    whole = time.perf_counter() - started
    print(f"the tutorial's file: found at {found:.1f} s, shown at {shown:.1f} s, of {whole:.1f} s")
    return "from finding a failure to its screen / the run", (shown - found) / whole


if __name__ == "__main__":
    rows = {"busy": busy, "fp16": fp16, "rejected": rejected}
    for name in sys.argv[1:] or rows:
        with tempfile.TemporaryDirectory() as scratch:
            label, ratio = rows[name](Path(scratch))
        print(f"{label:<48}{ratio:5.2f}", flush=True)
