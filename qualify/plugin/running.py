"""Opens trials and words their failures, in whichever process runs the tests."""

from __future__ import annotations

import json
import os
from collections.abc import Generator
from functools import partial
from typing import TYPE_CHECKING, Any

import pytest

from qualify.errors import Failure
from qualify.plugin.collection import SUITE, model_of
from qualify.plugin.resources import usable_cores
from qualify.plugin.settings import Settings
from qualify.plugin.transport import Link, is_remote

if TYPE_CHECKING:
    from qualify.trial.trial import Trial


class Running:
    def __init__(self, config: pytest.Config, settings: Settings, link: Link) -> None:
        self._config, self._settings, self._link = config, settings, link
        self._told: dict[tuple[str, str], str] = {}

    def _threads(self) -> int:
        """A model runs on one worker, so the cores are shared among the busy ones."""
        workers = getattr(self._config, "workerinput", {}).get("workercount", 1)
        busy = 1 if is_remote(self._config) else min(workers, len(self._settings.specs))
        cores, asked = usable_cores(), os.environ.get("OMP_NUM_THREADS", "")
        return max(1, min(cores // busy, int(asked) if asked.isdecimal() else cores))

    def open_trial(self, name: str) -> Trial:
        from qualify.trial.context import Context
        from qualify.trial.trial import Trial

        def send(kind: str, data: Any, blob: bytes = b"") -> None:
            self._link(name, kind, json.dumps(data), blob)

        settings = self._settings
        context = Context(
            cache=settings.cache,
            send=send,
            depth=settings.depth,
            seed=settings.seed,
            fresh=self._config.option.fresh,
            threads=self._threads(),
            saved_case=settings.saved_case,
            rerun=partial(settings.rerun_command, name),
        )
        return Trial(settings.specs[name], context)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        model = model_of(item)
        if not (model and report.failed and call.excinfo):
            return report
        error = call.excinfo.value
        if not isinstance(error, Failure):
            # A fault in qualify or in the machine says nothing about the file.
            ours = item.path.is_relative_to(SUITE) and not isinstance(error, AssertionError)
            if ours or call.when != "call" or isinstance(error, OSError | MemoryError):
                vars(report)["qualify"] = {"rejects": False}
            return report
        first = self._told.setdefault((model, error.cause), item.nodeid)
        repeat = first != item.nodeid
        name = first.rpartition("::")[2]
        report.sections = [part for part in report.sections if not item.path.is_relative_to(SUITE)]
        if repeat and error.blocking:
            report.outcome = "skipped"
            report.longrepr = (str(item.path), 0, f"not run, because {name} failed")
        else:
            report.longrepr = f"{error}\n  See {name} for more." if repeat else error.explain()
            vars(report)["qualify"] = {
                "rejects": error.rejects,
                "repeat": repeat,
                "title": error.title,
            }
        return report

    @pytest.hookimpl(trylast=True)
    def pytest_unconfigure(self) -> None:
        self._settings.cache.release()
        if is_remote(self._config):
            self._settings.cache.evict()
