"""Puts a double of `tensorrt`, and a stand-in for libcudart, in the way of a process.

The double runs the ONNX file with onnxruntime on the CPU. It keeps TensorRT's rules as they are
documented, not its arithmetic, and has never been compared with TensorRT on hardware.
"""

import atexit
import os
import shutil
import subprocess
import tempfile
from functools import lru_cache
from pathlib import Path

from . import tensorrt_plan
from .tensorrt_plan import VERSIONS

FOLDER = Path(__file__).parent
SWITCHES = {
    "parser_error": "parsing fails with this text",
    "build_error": "the build fails, and logs this text",
    "build_seconds": "the build takes this long",
    "build_megabytes": "the build takes this much memory",
    "build_signal": "the build dies of the signal with this number",
    "scale": "an engine built now multiplies its floating-point outputs by this",
    "refuse": "the call of this name logs an error and returns False, None or -1",
    "activation_bytes": "an engine says that its activations take this much",
    "no_gpu": "CUDA finds no device",
    "largest_buffer": "cudaMalloc runs out of memory above this many bytes",
}


def tensorrt_environment(version, **switches):
    """Variables to add to the environment of a process, for it to see this version."""
    assert version in VERSIONS and switches.keys() <= SWITCHES.keys()
    variables = {f"TENSORRT_DOUBLE_{name.upper()}": str(value) for name, value in switches.items()}
    variables.update(TENSORRT_DOUBLE_VERSION=version, TENSORRT_DOUBLE_CUDART=str(cudart()))
    for name, first in (("PYTHONPATH", FOLDER), ("LD_LIBRARY_PATH", cudart().parent)):
        variables[name] = os.pathsep.join(filter(None, [str(first), os.environ.get(name)]))
    return variables


def engine_settings(engine):
    """What an engine was built with: version, strongly_typed, flags, pinned, profiles, scale."""
    return tensorrt_plan.read(engine)[0]


def user_engine(model, version, profiles=(), scale=1.0):
    """An engine as if from trtexec. Each profile is {input: {"min": .., "opt": .., "max": ..}}."""
    settings = {"strongly_typed": False, "flags": ["TF32"], "pinned": [], "scale": scale}
    return tensorrt_plan.write(Path(model), version, profiles=list(profiles), **settings)


@lru_cache(maxsize=1)
def cudart():
    """Compiled once, under every name, so that a real libcudart is never the first found."""
    folder = Path(tempfile.mkdtemp(prefix="cudart-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    library = folder / "libcudart.so"
    compiler = os.environ.get("CC", "cc")
    subprocess.run([compiler, "-shared", "-fPIC", "-o", library, FOLDER / "cudart.c"], check=True)
    for suffix in ("11.0", "12", "13"):
        (folder / f"libcudart.so.{suffix}").symlink_to(library)
    return library
