"""Runs the real plugin inside this process, where many verdicts are needed."""

import contextlib
import io
import json
import os
import sys
from dataclasses import dataclass
from unittest import mock

import pytest
from forking import exporters_forked
from project import toml

from qualify.evidence import Evidence
from qualify.plugin import running
from qualify.report.ledger import Ledger


@dataclass
class Judgement:
    verdict: str
    told: str
    caveats: str
    evidence: Evidence
    bundle: object


def judge(root, explain=False, **keys):
    """It stops at the first failure, and leaves that undiagnosed, unless it is to `explain`."""
    project, ledgers, add = root / "project", set(), Ledger.add
    project.mkdir(parents=True, exist_ok=True)
    lines = [f"{key} = {toml(value)}" for key, value in keys.items()]
    (root / "models.toml").write_text("\n".join(["[models.m]", *lines]))
    (project / "pytest.ini").touch()

    def noting(ledger, *record):
        ledgers.add(ledger)
        add(ledger, *record)

    settings = {"QUALIFY_CACHE": str(root / ".cache"), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    with (
        contextlib.chdir(project),
        contextlib.redirect_stdout(output := io.StringIO()),
        contextlib.redirect_stderr(output),
        mock.patch.dict(os.environ, settings),
        mock.patch.object(sys, "path", [*sys.path]),
        mock.patch.object(Ledger, "add", noting),
        exporters_forked(),
        # With PyTorch loaded, collecting would take half of the time.
        mock.patch.multiple("gc", collect=mock.DEFAULT, freeze=mock.DEFAULT),
        mock.patch.object(running, "_explained", running._explained if explain else str),
    ):
        options = ["-p", "qualify.plugin.entry", "-s", "--models-file=../models.toml"]
        status = pytest.main([*options, *["-x"] * (not explain)])
    assert status in (0, 1) and ledgers, output.getvalue()
    signoff = json.loads((project / "reports/m/signoff.json").read_text())
    told = " ".join([*signoff["reasons"], *(test["message"] for test in signoff["tests"])])
    caveats, evidence = " ".join(signoff["caveats"]), ledgers.pop().evidence
    return Judgement(
        signoff["verdict"], " ".join(told.split()), caveats, evidence, project / "reports/m"
    )
