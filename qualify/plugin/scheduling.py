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
        unfinished = (
            (scope, test)
            for scope, tests in workload.items()
            for test, is_done in tests.items()
            if not is_done
        )
        scope, crashed_test = next(unfinished, (None, None))
        if scope is not None:
            del workload[scope]
        super().remove_node(node)
        return crashed_test
