"""The version, its enums, the logger, and the habits of the bindings."""

import enum
import functools
import os
import weakref

from tensorrt_plan import VERSIONS

VERSION = os.environ["TENSORRT_DOUBLE_VERSION"]
MAJOR = int(VERSION.split(".")[0])
__version__ = VERSIONS[VERSION]


def switch(name, default=""):
    return os.environ.get(f"TENSORRT_DOUBLE_{name.upper()}", default)


class _Enum(enum.Enum):
    """Like the bindings' enums, it is not an int until it is converted."""

    def __int__(self):
        return self.value


BuilderFlag = _Enum(
    "BuilderFlag",
    {
        8: {"FP16": 0, "INT8": 1, "TF32": 7, "OBEY_PRECISION_CONSTRAINTS": 10},
        10: {"FP16": 0, "INT8": 1, "TF32": 6, "OBEY_PRECISION_CONSTRAINTS": 9},
        11: {"TF32": 6},
    }[MAJOR],
)
NetworkDefinitionCreationFlag = _Enum(
    "NetworkDefinitionCreationFlag",
    {
        8: {"EXPLICIT_BATCH": 0},
        10: {"EXPLICIT_BATCH": 0, "STRONGLY_TYPED": 1},
        11: {"STRONGLY_TYPED": 0},
    }[MAJOR],
)
_TYPES = {"FLOAT": 0, "HALF": 1, "INT8": 2, "INT32": 3, "BOOL": 4, "UINT8": 5}
DataType = _Enum("DataType", _TYPES if MAJOR == 8 else dict(_TYPES, BF16=7, INT64=8))
TensorIOMode = _Enum("TensorIOMode", {"NONE": 0, "INPUT": 1, "OUTPUT": 2})
TensorLocation = _Enum("TensorLocation", {"DEVICE": 0, "HOST": 1})
_Severity = _Enum("Severity", {"INTERNAL_ERROR": 0, "ERROR": 1, "WARNING": 2})


class Dims:
    """Not a tuple. Without sizes it is TensorRT's invalid shape, which cannot be read."""

    def __init__(self, sizes=None):
        self._sizes = sizes

    def __len__(self):
        return -1 if self._sizes is None else len(self._sizes)

    def __getitem__(self, index):
        return self._sizes[index]


class Closed:
    """Refuses to set a name that the class lacks, as the bindings do."""

    def __setattr__(self, name, value):
        if not name.startswith("_") and not hasattr(type(self), name):
            raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")
        super().__setattr__(name, value)


class ILogger:
    ERROR, WARNING = _Severity.ERROR, _Severity.WARNING
    _initialised = False  # A subclass must call __init__.

    def __init__(self):
        self._initialised = True

    def log(self, severity, msg):
        raise NotImplementedError


_first_logger = []


def register(logger):
    """TensorRT logs to the first logger that it is given, and does not keep it alive."""
    expectation_for(logger, ILogger)
    if not _first_logger:
        _first_logger.append(weakref.ref(logger))


def log(severity, message):
    _first_logger[0]().log(severity, message)


def fail(message, result=False):
    log(ILogger.ERROR, message)
    return result


def expectation_for(value, kind):
    if not isinstance(value, kind) or not getattr(value, "_initialised", True):
        raise TypeError(f"incompatible function arguments: {value!r} is no {kind.__name__}")


def refusable(result):
    """Lets the `refuse` switch make this call fail with `result`."""

    def decorate(call):
        @functools.wraps(call)
        def guarded(*arguments, **named):
            if switch("refuse") == call.__name__:
                return fail("Refused by the double", result)
            return call(*arguments, **named)

        return guarded

    return decorate


def init_libnvinfer_plugins(logger, namespace):
    register(logger)
    return switch("refuse") != "init_libnvinfer_plugins"
