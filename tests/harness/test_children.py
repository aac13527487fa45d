"""A child that hangs or dies gives a typed reason, and no verdict depends on the clock."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from fixed_models import entry as fixed_entry
from in_process import judge
from own_models import Own, entry

from qualify.portable import children, resources
from qualify.portable.children import Bounds, Child, ChildFailure, Ending
from qualify.reference.python_child import start_module
from qualify.regimes.partition import Regimes

LONG = Bounds(seconds=600)


def spin():
    while True:
        pass


def hoard():
    held = b"x" * (256 << 20)
    time.sleep(len(held))


def wait_until_gone(processes):
    alive = psutil.wait_procs(processes, timeout=20)[1]
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []


@pytest.mark.parametrize(
    ("work", "bounds", "ending", "told"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), LONG, Ending.DIED, "died of SIGKILL"),
        (lambda: 1 / 0, LONG, Ending.DIED, "ZeroDivisionError"),
        (lambda: time.sleep(600), LONG, Ending.HUNG, "did no work"),
        (spin, Bounds(seconds=0.2), Ending.OVERRAN, children.WATCHDOG_VARIABLE),
        (hoard, Bounds(600, (128 << 20) / resources.memory_limit()), Ending.OUT_OF_MEMORY, "GB"),
    ],
)
def test_each_way_to_fail_has_its_own_reason(monkeypatch, work, bounds, ending, told):
    monkeypatch.setattr(children, "MOST_IDLE_SECONDS", 0.5 if ending is Ending.HUNG else 600)
    with Child("The child", bounds) as child, pytest.raises(ChildFailure) as raised:
        child.fork(work)
        child.wait()
    assert raised.value.ending is ending
    assert told in " ".join([str(raised.value), *raised.value.facts])


def test_work_of_a_descendant_counts_and_it_is_ended_too():
    with Child("The child", LONG) as child:
        child.run(["sh", "-c", "while :; do :; done & echo $!; wait"])
        while not child.output or resources.usage_of(child._process.pid).cpu_seconds < 0.1:
            time.sleep(0.02)
        descendant = psutil.Process(int(child.output))
    wait_until_gone([descendant])


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_children_end_with_their_parent_even_while_a_library_holds_pythons_lock(ending):
    program = """
import ctypes, os
from qualify.portable.children import Bounds, Child

def nested(work):
    child = Child("", Bounds(600))
    child.fork(work, keep_streams=True)
    child.wait()

nested(lambda: nested(lambda: (os.write(1, b"started\\n"), ctypes.PyDLL(None).sleep(600))))
"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        descendants = psutil.Process(parent.pid).children(recursive=True)
        parent.send_signal(ending)
    assert len(descendants) == 2
    wait_until_gone(descendants)


def test_fork_leaves_the_parents_garbage_alone():
    program = """
import gc, os
from qualify.portable.children import Bounds, Child

class Session:
    def __del__(self, parent=os.getpid()):
        os._exit(os.getpid() != parent)

gc.disable()
cycle = [Session()]
cycle.append(cycle)
del cycle
child = Child("", Bounds(600))
child.fork(gc.collect)
child.wait()
os._exit(0)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.mark.parametrize("file", ["job/memory.max", "memory/job/memory.limit_in_bytes"])
def test_memory_is_bounded_by_any_cgroup_above_the_process(tmp_path, monkeypatch, file):
    monkeypatch.setattr(resources, "_read", lambda path: "0::/job/step\n")
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text("1000000\n")
    assert resources.memory_limit(tmp_path) == 1_000_000


def patch_path_reader(root, monkeypatch, line):
    """Have the child that reads the paths run this line first."""
    (root / "project").mkdir(exist_ok=True)
    source = f"import os\nfrom qualify.regimes import symbolic\n{line}\n"
    source += "from qualify.comparison.path_reader import _main\n_main()"
    (root / "project/path_reader.py").write_text(source)

    def start(child, _, *job):
        start_module(child, "path_reader", *job)

    monkeypatch.setattr("qualify.comparison.path_reader.start_module", start)


@pytest.mark.parametrize(
    ("trouble", "told"),
    [
        ("os.kill(os.getpid(), 9)", "died of SIGKILL"),
        pytest.param("bytes(1 << 60)", "MemoryError", marks=pytest.mark.slow),
    ],
)
def test_path_analysis_that_fails_is_incomplete_and_not_cached(
    tmp_path, monkeypatch, trouble, told
):
    keys = entry(tmp_path, "AtOneLength", axes={"time": [2, 2000]})
    with monkeypatch.context() as patch:
        patch_path_reader(tmp_path, patch, f"symbolic.SymbolicModel.path = lambda *_: {trouble}")
        found = judge(tmp_path, **keys)
    assert found.verdict == "incomplete" and told in found.told
    assert judge(tmp_path, **keys).verdict == "rejected"


@pytest.mark.slow
def test_hung_exporter_is_stopped_and_frees_the_cache(project):
    source = """
        import time
        from own_models import Own

        class Hanging(Own):
            def forward_for_export(self, model, inputs):
                time.sleep(600)
    """
    project.write("hanging.py", source)
    project.write("own_models.py", open(sys.modules[Own.__module__].__file__).read())  # noqa: SIM115
    keys = entry(project.root, "Base")
    project.models({"hung": keys | {"task": "hanging:Hanging"}, "next": keys})
    project.env[children.WATCHDOG_VARIABLE] = "3"
    project.pytest("--model=hung")
    assert project.verdict("hung") == "incomplete"
    assert "The exporter did not finish: it took over 3 s" in project.told("hung")
    project.env[children.WATCHDOG_VARIABLE] = "soon"
    assert "whole number of seconds" in project.pytest("--model=next").stdout
    del project.env[children.WATCHDOG_VARIABLE]
    assert project.pytest("--model=next").returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda root: entry(root, "AtOneLength", axes={"time": [2, 2000]}),
        lambda root: fixed_entry(root, "Convolutional", {"samples": 120}, precision="int8"),
    ],
    ids=["paths", "conversion"],
)
def test_slow_machine_makes_the_same_plan_bytes_and_verdict(tmp_path, monkeypatch, make):
    def outcome(name):
        (root := tmp_path / name).mkdir()
        found = judge(root, **make(root))
        cases = [result.id for result in found.evidence.results]
        file = (found.bundle / "model/model.onnx").read_bytes()
        return found.verdict, cases, file, found.evidence.last(Regimes)

    usual, clock = outcome("usual"), time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: 100_000 * clock())
    assert outcome("slow") == usual


def test_path_analysis_stops_at_a_count_of_operators(tmp_path, monkeypatch):
    patch_path_reader(tmp_path, monkeypatch, "symbolic.MOST_OPERATORS = 2")
    assert "one pass has over 2 operators" in judge(tmp_path, **entry(tmp_path, "Base")).caveats
