"""What is done beside the tests changes no result, and ends with the run."""

import os
import threading

import numpy as np
import pytest

from qualify.bench.ahead import Ahead
from qualify.bench.plan import Plan
from qualify.cache import usage
from qualify.cache.cache import Cache
from qualify.config.entry import Entry
from qualify.portable.files import sha256
from qualify.reference.reference import Reference
from qualify.report.ledger import Ledger
from qualify.run import Run


@pytest.fixture
def started(tmp_path, monkeypatch, checkpoints):
    """Gives a reference whose export has just ended, and the helpers that were forked for it."""
    monkeypatch.setenv("QUALIFY_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("gc.freeze", lambda: None)

    def start(threads=2, fresh=True, **keys):
        axes = {"batch": [1, 2], "sequence": [2, 6]}
        keys |= {"checkpoint": str(checkpoints["bert"]), "task": "text-classification"}
        entry = Entry(name="m", file=tmp_path / "models.toml", axes=axes, **keys)
        run = Run(Cache(), lambda *_: None, "smoke", 0, fresh, threads, None, str)
        ahead = Ahead(reference := Reference(entry, run))
        steps = ahead.steps()
        next(steps), next(steps), steps.close()
        return reference, ahead._helpers

    return start


def test_helper_hands_over_what_the_worker_would_compute_even_in_a_fresh_run(started, monkeypatch):
    monkeypatch.setattr(os, "sched_setscheduler", lambda *_: None)  # The other core is busy here.
    reference, helpers = started()
    for helper in helpers:
        helper.wait()
    runs, cases = reference.runs, [case for case in Plan(reference).standard_cases() if case.shape]
    with monkeypatch.context() as patch:
        patch.setattr(reference.model, "forward", pytest.fail)
        handed = [runs.expect(runs.batch(case)).outputs["logits"] for case in cases]
    for case, logits in zip(cases, handed, strict=True):
        own = reference.model.forward(runs.batch(case).inputs)["logits"]
        np.testing.assert_allclose(logits, own, atol=1e-5)


def test_no_helper_loads_a_model_of_its_own(started):
    for helper in started()[1]:
        helper.close()
    assert started(fresh=False)[1] == []


@pytest.mark.parametrize("keys", [{"threads": 1}, {"trust_remote_code": True}])
def test_no_helper_takes_the_only_core_or_runs_the_users_code(started, keys):
    assert started(**keys)[1] == []


def test_files_that_the_report_reads_are_no_part_of_a_task(tmp_path):
    ours, theirs = tmp_path / "bundle.onnx", tmp_path / "weights.bin"
    ours.touch(), theirs.touch()
    with usage.watching():
        Ledger(None, tmp_path, "standard", 0).meanwhile(sha256, ours).result()
        loader = threading.Thread(target=sha256, args=[theirs])
        loader.start(), loader.join()
    assert usage.used_files("task") & {str(ours), str(theirs)} == {str(theirs)}
