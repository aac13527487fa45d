"""Imports `tensorrt`, and turns its many ways of failing into RuntimeFault.

This has run against TensorRT-RTX on a CPU and against a test double, never on a Jetson.
"""

from __future__ import annotations

from collections import deque
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, Iterator

from .build import release
from .runner import MachineFault, RuntimeFault

# A call that fails returns False or None, and tells only the logger why.
_errors: deque[str] = deque(maxlen=3)


def installed_version() -> str:
    return str(_import().__version__)


def load() -> tuple[Any, Any]:
    """The module and its logger."""
    trt = _import()
    if release(trt.__version__) < (8, 5):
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
    """For use inside `explained`. An empty network is falsy too, so truth would not do."""
    if result is None or result is False:
        raise RuntimeError(f"{call} returned {result}")
    return result


@contextmanager
def explained(problem: str, fix: str, kind: type[RuntimeFault] = RuntimeFault) -> Iterator[None]:
    _errors.clear()
    try:
        yield
    except RuntimeFault:
        raise
    except Exception as error:
        causes = [" ".join(str(error).split()) or type(error).__name__, *_errors]
        cause = "; ".join(dict.fromkeys(cause.rstrip(".") for cause in causes))
        raise kind(f"{problem}: {cause}. {fix}") from None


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
    """TensorRT goes on using the first logger that it is given, so this one is never freed."""

    class Logger(trt.ILogger):
        def log(self, severity: Any, msg: str) -> None:
            if int(severity) <= int(trt.ILogger.ERROR):
                _errors.append(" ".join(msg.split())[:500])

    return Logger()
