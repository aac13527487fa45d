"""The pytest11 entry point. Every pytest run in the environment loads it, so it stays small and
loads the real plugin only in a project that uses qualify.
"""

import os
import re
import shlex
from collections.abc import Generator, Sequence
from pathlib import Path

import pytest

from qualify.plugin.project_root import find_models_file

VALUE_OPTIONS = (
    "--model",
    "--models-file",
    "--reports",
    "--checkpoint",
    "--onnx",
    "--target",
    "--baseline",
    "--case",
    "--device",
    "--device-python",
)
_PLUGIN = "qualify.plugin.main"
_TORCH_DEFAULTS = {
    "OMP_WAIT_POLICY": "PASSIVE",  # A thread that spins takes the core from the one it waits for.
    "THP_MEM_ALLOC_ENABLE": "1",  # Without huge pages, page faults can take a third of a pass.
}


def _looks_ours(path: Path | None) -> bool:
    """Judged by its text, so that a file with a syntax error still gets its message."""
    try:
        text = path.read_bytes().replace(b"\0", b"") if path else b""
    except OSError:
        return False
    signs = (rb"\bmodels\b", rb"\bcheckpoint\W*=", rb"\btask\W*=")
    signs_of_a_lone_file = (rb"\bmodels\b", rb"\bonnx\W*=", rb"\btarget\W*=")
    return any(all(re.search(sign, text) for sign in own) for own in (signs, signs_of_a_lone_file))


def _given(option: str, args: Sequence[str]) -> bool:
    return any(arg.partition("=")[0] == option for arg in args)


def _joined(args: Sequence[str]) -> list[str]:
    """`--onnx PATH` as `--onnx=PATH`, wherever pytest could take PATH for a test path."""
    joined: list[str] = []
    for arg in args:
        if joined and joined[-1] in VALUE_OPTIONS and os.path.exists(arg):
            joined[-1] += f"={arg}"
        else:
            joined.append(arg)
    return joined


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> Generator[None, None, None]:
    ours = _given("--models-file", args) or _looks_ours(find_models_file(early_config))
    if ours:
        for name, value in _TORCH_DEFAULTS.items():  # A conftest.py may import torch.
            os.environ.setdefault(name, value)
        # Keep conftest.py files beside a checkpoint or an ONNX file from being loaded.
        known = early_config.known_args_namespace
        known.file_or_dir = parser.parse_known_args(_joined(args)).file_or_dir
    try:
        yield
    except Exception:  # A conftest.py does not import.
        if ours and parser.parse_known_and_unknown_args(["--model=probe"])[1]:
            from qualify.plugin.stale_signoffs import withdraw

            early_config.pluginmanager.import_plugin(_PLUGIN)
            withdraw(early_config, parser, args)
        raise
    if ours or _given("--model", args):
        _, unknown = parser.parse_known_and_unknown_args(["--model=probe"])
        if unknown:
            early_config.pluginmanager.import_plugin(_PLUGIN)
        elif _given("--models-file", args):
            raise pytest.UsageError("qualify needs --model, which this project defines itself.")


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> int | None:
    """pytest picks its rootdir before it knows our options, so a path after one misleads it."""
    if not config.pluginmanager.has_plugin(_PLUGIN) or hasattr(config, "workerinput"):
        return None
    args = [str(arg) for arg in config.invocation_params.args]
    extra = shlex.split(os.environ.get("PYTEST_ADDOPTS", ""))
    if _joined(args) == args and _joined(extra) == extra:
        return None
    if extra:
        os.environ["PYTEST_ADDOPTS"] = shlex.join(_joined(extra))
    return pytest.main(_joined(args), list(config.invocation_params.plugins or ()))
