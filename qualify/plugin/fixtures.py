"""The fixtures. Only `export` is public."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from qualify.api import Export
    from qualify.trial.trial import Trial


@pytest.fixture(scope="session")
def _trial(request: pytest.FixtureRequest) -> Iterator[Trial]:
    """What stands behind `export`. It is parametrised over the selected models."""
    running = request.config.pluginmanager.get_plugin("qualify-running")
    assert running is not None
    trial = running.open_trial(request.param)
    yield trial
    trial.close()


@pytest.fixture(scope="session")
def export(_trial: Trial) -> Export:
    """The ONNX export of one selected entry of models.toml."""
    from qualify.api import Export

    return Export(_trial)
