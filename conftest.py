"""This repository's own set-up. It does not ship in the wheel."""

from pathlib import Path

HARNESS = Path(__file__).parent / "tests" / "harness"
EXAMPLES = Path(__file__).parent / "examples"  # Each is a project of its own.


def pytest_ignore_collect(collection_path, config):
    """The tests of qualify itself run only when a path asks for them, never in a model's run."""
    asked = config.args_source == config.ArgsSource.ARGS and not config.getoption("model", None)
    return (collection_path == HARNESS and not asked) or collection_path == EXAMPLES or None
