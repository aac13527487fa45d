"""What a run leaves out or reuses changes no verdict, and it says so."""

import os
import subprocess
import sys
import threading

import numpy as np
import onnx
import onnxruntime
import pytest
from doubles import tensorrt_environment
from exporting import edit
from fixed_models import supplied
from in_process import judge
from own_models import entry

from qualify.cache import usage
from qualify.portable.files import sha256
from qualify.portable.runners.onnxruntime import session_options
from qualify.report.ledger import Ledger


@pytest.fixture
def sessions(monkeypatch):
    """The files of the onnxruntime sessions that are opened."""
    opened, start = [], onnxruntime.InferenceSession.__init__

    def noting(session, path, *args, **keys):
        opened.append(path)
        start(session, path, *args, **keys)

    monkeypatch.setattr(onnxruntime.InferenceSession, "__init__", noting)
    return opened


def doubled_weight(model):
    weight = model.graph.initializer[0]
    values = onnx.numpy_helper.to_array(weight) * np.float32(2)
    weight.CopyFrom(onnx.numpy_helper.from_array(values, weight.name))


def test_results_are_reused_only_for_the_same_bytes_and_processor(tmp_path, sessions, monkeypatch):
    def run():
        sessions.clear()
        found = judge(tmp_path, **keys)
        says_reused = '"results_reused": true' in (found.bundle / "signoff.json").read_text()
        assert says_reused == (not sessions)
        return found.verdict, says_reused, found.evidence.results

    keys = supplied(tmp_path, "Policy")
    cold, warm = run(), run()
    assert (cold[:2], warm[:2]) == (("qualified", False), ("qualified", True))
    assert cold[2] == warm[2]
    with monkeypatch.context() as patch:
        patch.setattr("qualify.candidate.kept_results.processor", lambda: ["another"])
        assert run()[:2] == ("qualified", False)
    edit(keys["onnx"], doubled_weight)
    assert run()[:2] == ("rejected", False)


@pytest.mark.slow
def test_fresh_run_reuses_nothing(copied):
    assert "results were reused" in copied.pytest().stdout
    assert "results were reused" not in copied.pytest("--fresh").stdout
    assert not copied.signoff("tiny")["results_reused"]


@pytest.mark.parametrize("workers", ["0", pytest.param("1", marks=pytest.mark.slow)])
def test_failure_is_shown_when_it_is_found_and_more_cases_are_left_out(project, workers):
    keys = supplied(project.root, "Policy")
    edit(keys["onnx"], doubled_weight)
    project.write("conftest.py", f"import sys\nsys.path.append({os.path.dirname(__file__)!r})")
    project.models({"m": keys}).write("test_late.py", "def test_late(qualify_entry): pass")
    told = project.pytest("-v", "-n", workers).stdout
    assert told.count("  rerun ") == 1 and told.index("  rerun ") < told.index("test_late[m]")
    project.assert_rejected("m", "rerun")
    skipped = project.junit("m").find(".//testcase[@name='test_content_sweep[m]']/skipped")
    assert "has rejected the file" in skipped.text


@pytest.mark.slow
def test_host_never_forks(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fork", lambda: pytest.fail("it forked"))
    assert judge(tmp_path, **entry(tmp_path, "Base")).verdict == "qualified"


def test_replay_forks_only_where_it_has_one_thread(copied):
    check = "os.register_at_fork(before=lambda: print('threads', threading.active_count()))"
    site = copied.write("site/sitecustomize.py", f"import os, threading\n{check}").parent
    environment = os.environ | tensorrt_environment("8.5") | {"PYTHONUNBUFFERED": "1"}
    environment["PYTHONPATH"] += f"{os.pathsep}{site}"
    command = [sys.executable, copied.reports / "tiny/replay.pyz", "--runtime=tensorrt"]
    told = subprocess.check_output(command, env=environment, text=True)
    told += (copied.reports / "tiny/device/signoff.json").read_text()
    assert told.count("threads ") == told.count("threads 1") == 2


@pytest.mark.parametrize(("given", "used"), [(None, "PASSIVE"), ("ACTIVE", "ACTIVE")])
def test_threads_do_not_spin_unless_the_user_asks(copied, monkeypatch, given, used):
    copied.env.pop("OMP_WAIT_POLICY", None)
    copied.env |= {"OMP_WAIT_POLICY": given} if given else {}
    copied.write("conftest.py", "import os\nprint('policy', os.environ['OMP_WAIT_POLICY'])")
    assert f"policy {used}" in copied.pytest("--collect-only", "-s").stdout
    monkeypatch.setenv("OMP_WAIT_POLICY", "PASSIVE")
    assert session_options().get_session_config_entry("session.intra_op.allow_spinning") == "0"


def test_files_that_the_report_reads_are_no_part_of_a_task(tmp_path):
    ours, theirs = tmp_path / "bundle.onnx", tmp_path / "weights.bin"
    ours.touch(), theirs.touch()
    with usage.watching():
        Ledger(None, tmp_path, "standard", 0).meanwhile(sha256, ours).result()
        loader = threading.Thread(target=sha256, args=[theirs])
        loader.start(), loader.join()
    assert usage.used_files("task") & {str(ours), str(theirs)} == {str(theirs)}
