"""Imports `tensorrt`, and turns its many ways of failing into RuntimeFault.

A TensorRT call that fails usually returns False or None, and tells only its logger why. So calls
are written like this, and the fault's message then holds what was logged:

    with explained("TensorRT cannot load the engine", "Build it on this device."):
        engine = require(runtime.deserialize_cuda_engine(data), "deserialize_cuda_engine")

This has run against TensorRT-RTX on a CPU and against a test double, never on a Jetson.
"""

from __future__ import annotations

from collections import deque
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, Iterator

from .build import release
from .runner import MachineFault, RuntimeFault

_OLDEST_RELEASE = (8, 5)  # The first that addresses tensors by name.
_MOST_LETTERS = 500  # Of one logged error.
_logged_errors: deque[str] = deque(maxlen=3)  # The last few since `explained` was entered.


def installed_version() -> str:
    """Return TensorRT's version, or raise `MachineFault` if it cannot be imported."""
    return str(_import().__version__)


def load() -> tuple[Any, Any]:
    """Return the `tensorrt` module, with its plugins loaded, and its logger."""
    trt = _import()
    if release(trt.__version__) < _OLDEST_RELEASE:
        raise MachineFault(
            f"TensorRT {trt.__version__} is too old for this runner, which needs 8.5 "
            "(JetPack 5.1) or later. Update JetPack, or use --runtime onnxruntime."
        )
    fix = "Reinstall it: sudo apt install nvidia-jetpack."
    with explained("TensorRT cannot start", fix, MachineFault):
        logger = _logger(trt)
        require(trt.init_libnvinfer_plugins(logger, ""), "init_libnvinfer_plugins")
    return trt, logger


def require(result: Any, call: str) -> Any:
    """Return the result of the TensorRT function `call`, or raise an error for `explained`."""
    # An empty network is falsy too, so a test of truth would not do.
    if result is None or result is False:
        raise RuntimeError(f"{call} returned {result}")
    return result


@contextmanager
def explained(
    problem: str, fix: str, fault_type: type[RuntimeFault] = RuntimeFault
) -> Iterator[None]:
    """Turn an error in the block into a `fault_type` that reads "problem: causes. fix".

    The causes are the error's own message and what TensorRT logged. A `RuntimeFault` is explained
    already, and passes through.
    """
    _logged_errors.clear()
    try:
        yield
    except RuntimeFault:
        raise
    except Exception as error:
        message = " ".join(str(error).split()) or type(error).__name__
        causes = [cause.rstrip(".") for cause in (message, *_logged_errors)]
        distinct_causes = "; ".join(dict.fromkeys(causes))
        raise fault_type(f"{problem}: {distinct_causes}. {fix}") from None


def _import() -> Any:
    fix = (
        "JetPack installs it for the system Python (sudo apt install python3-libnvinfer): "
        "use /usr/bin/python3, or a virtual environment made with --system-site-packages."
    )
    with explained("The tensorrt module cannot be imported", fix, MachineFault):
        import tensorrt as trt

        # Any folder named tensorrt imports, as an empty package.
        require(trt.__version__, "__version__")
    return trt


@lru_cache(maxsize=None)
def _logger(trt: Any) -> Any:
    """Return the logger that collects TensorRT's errors.

    TensorRT goes on using the first logger that it is given, so this one is never freed.
    """

    class Logger(trt.ILogger):
        def log(self, severity: Any, msg: str) -> None:
            if int(severity) <= int(trt.ILogger.ERROR):
                _logged_errors.append(" ".join(msg.split())[:_MOST_LETTERS])

    return Logger()
