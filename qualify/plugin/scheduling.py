"""Gives each model to one worker.

It is then loaded once and each case runs once. With workers on several machines, all of its
evidence is also about one copy of the file.
"""

from typing import Any

import pytest
from xdist.scheduler import LoadScopeScheduling


class ModelScheduling(LoadScopeScheduling):
    def __init__(self, config: pytest.Config, log: Any, models: dict[str, str]) -> None:
        super().__init__(config, log)
        self._models = models

    def _split_scope(self, nodeid: str) -> str:
        return f"model {self._models[nodeid]}" if nodeid in self._models else nodeid

    def remove_node(self, node: Any) -> str | None:
        """Retire the test that killed the worker, and the rest of its model, which would too."""
        workload = self.assigned_work[node]
        pending = [
            (s, test) for s, tests in workload.items() for test, done in tests.items() if not done
        ]
        if pending:
            del workload[pending[0][0]]
        super().remove_node(node)
        return pending[0][1] if pending else None
