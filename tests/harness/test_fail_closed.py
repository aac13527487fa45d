"""Nothing short of a whole, real pass leaves `qualified`, and the next run recovers."""

import contextlib
import os
import resource
import shlex
import shutil
import signal
import time

import catalogue
import psutil
import pytest
from project import classifier

from qualify.plugin.lost_tests import written_tests


@pytest.fixture(params=["0", pytest.param("2", marks=pytest.mark.slow)], ids=["serial", "xdist"])
def workers(request):
    return f"-n{request.param}"


def also_with_workers(cases, chosen):
    """Every case alone, and with workers one of each way in which it reaches the controller."""
    beside = [pytest.param("-n2", case, marks=pytest.mark.slow) for case in chosen]
    return [("-n0", case) for case in cases] + beside


@pytest.fixture
def own_cache(copied):
    copied.env["QUALIFY_CACHE"] = str(copied.root / ".cache")
    return copied.root / ".cache"


def assert_recovers(project):
    for name in ("conftest.py", "test_extra.py"):
        (project.root / name).unlink(missing_ok=True)
    result = project.pytest()
    assert result.returncode == 0, result.stdout
    assert project.qualify("verify", "reports/tiny").returncode == 0
    assert not list(project.reports.glob("tiny/.*"))


NARROWING = ["--deselect tests/test_cases.py", "--ignore tests", "--depth smoke", "-k parity"]
NARROWING += ["-m 'not parametrize'", "--lf", "tests/test_cases.py"]


@pytest.mark.parametrize(("workers", "args"), also_with_workers(NARROWING, NARROWING[:2]))
def test_narrowed_run_exits_0_and_is_incomplete(copied, workers, args):
    result = copied.pytest(workers, *shlex.split(args))
    assert result.returncode == 0, result.stdout
    assert copied.verdict("tiny") == "incomplete"
    assert copied.qualify("verify", "reports/tiny").returncode == 1


def test_collect_only_signs_nothing(copied, workers):
    shutil.rmtree(copied.reports)
    assert copied.pytest(workers, "--collect-only").returncode == 0
    assert not copied.reports.exists()


SABOTAGE = {
    "skip": ("test_extra.py", "import pytest\ndef test_x(export): pytest.skip()"),
    "xfail": ("test_extra.py", "import pytest\n@pytest.mark.xfail\ndef test_x(export): assert 0"),
    "skipped-module": (
        "test_extra.py",
        "import pytest\npytest.importorskip('no')\ndef test_x(export): ...",
    ),
    "exit": (
        "test_extra.py",
        "import pytest\ndef test_x(export): pytest.exit('bye', returncode=0)",
    ),
    "dropped": ("conftest.py", "def pytest_collection_modifyitems(items): del items[5]"),
    "standing-filter": ("pytest.ini", "[pytest]\naddopts = -k 'not sweep'"),
    "ignored": ("pytest.ini", "[pytest]\naddopts = --ignore=tests"),
    "not-recursed": ("pytest.ini", "[pytest]\nnorecursedirs = tests"),
    "other-functions": ("pytest.ini", "[pytest]\npython_functions = check_*"),
    "standing-path": ("pytest.ini", "[pytest]\naddopts = reports"),
    "standing-smoke": ("pytest.ini", "[pytest]\naddopts = --depth smoke"),
    "collect-ignore": ("conftest.py", "collect_ignore_glob = ['*_cases.py']"),
    "dropped-first": (
        "conftest.py",
        "import pytest\n@pytest.hookimpl(wrapper=True, tryfirst=True)\n"
        "def pytest_collection_modifyitems(items): del items[-1]; yield",
    ),
    "excused-by-a-fixture": (
        "conftest.py",
        "import pytest, qualify\n@pytest.fixture(autouse=True)\n"
        "def gpu(request): 'sweep' in request.node.name and qualify.not_applicable('no GPU')",
    ),
    "process-dies": ("test_extra.py", "import os\ndef test_x(export): os._exit(1)"),
    "runtime-aborts": (
        "conftest.py",
        "import os, onnxruntime, qualify.candidate.kept_results as kept\n"
        "kept.processor = lambda: ['one that has no results in the cache']\n"
        "onnxruntime.InferenceSession.run = lambda *args: os.abort()",
    ),
}


@pytest.mark.parametrize(
    ("workers", "how"),
    also_with_workers(SABOTAGE, ["skip", "skipped-module", "exit", "dropped", "process-dies"]),
)
@pytest.mark.slow
def test_a_test_that_does_not_really_pass(copied, workers, how):
    path = copied.write(*SABOTAGE[how])
    assert copied.pytest(workers).returncode != 0
    assert copied.verdict("tiny") == "incomplete"
    if how.endswith(("dies", "aborts")):
        path.unlink()
        assert_recovers(copied)


@pytest.mark.parametrize("options", ["-k checker", "--collect-only"])
def test_filter_in_the_environment_is_no_narrowing(copied, workers, options):
    assert copied.pytest(workers, env={"PYTEST_ADDOPTS": options}).returncode != 0


def test_ignored_tests_that_are_not_this_models_do_no_harm(copied):
    copied.write("pytest.ini", "[pytest]\naddopts = --ignore=other")
    own_fixture = "import pytest\n@pytest.fixture\ndef export(): ...\ndef test_x(export): ..."
    copied.write("other/test_own.py", own_fixture)
    copied.write(
        "other/test_b.py", "import pytest\n@pytest.mark.model('b')\ndef test_x(export): ..."
    )
    assert copied.pytest().returncode == 0


def test_failed_result_that_no_test_looks_at(project, checkpoints):
    def negated_on_one_word(model, **inputs):
        hit = (inputs["input_ids"] == 6).sum(1, keepdim=True) == 7
        return catalogue.logits(model, **inputs) * (1 - 2 * hit.float())

    path = catalogue.text(checkpoints["modernbert"], project.root / "m.onnx", negated_on_one_word)
    project.models({"tiny": classifier(checkpoints["modernbert"], onnx=path)})
    project.write("test_x.py", "def test_x(export): export.compare(['word ' * 7])")
    result = project.pytest()
    assert result.returncode == 1 and "failed" not in result.stdout.splitlines()[-1]
    project.assert_rejected("tiny", "the file fails at batch 1, sequence 9 (regressions)")


def test_stopping_at_the_first_failure(copied, workers):
    copied.write("test_extra.py", "def test_x(export): assert 0")
    assert copied.pytest(workers, "-x").returncode != 0
    assert copied.verdict("tiny") == "rejected"


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signal_during_a_test(copied, workers, number):
    copied.write(
        "test_extra.py", "import time\ndef test_x(export): open('ready', 'w'); time.sleep(200)"
    )
    # A background job inherits an ignored SIGINT.
    with copied.start(
        "pytest", workers, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as process:
        wait_for((copied.root / "ready").exists)
        os.killpg(process.pid, number)
        process.communicate()
    assert process.returncode != 0
    assert copied.verdict("tiny") == "incomplete"
    assert_recovers(copied)


@pytest.mark.slow
def test_killed_during_export(copied, own_cache, workers):
    with copied.start("pytest", workers) as process:
        family = psutil.Process(process.pid)

        def exporters():
            with contextlib.suppress(psutil.NoSuchProcess):
                children = family.children(recursive=True)
                return [own for own in children if "qualify.candidate.exporters" in own.cmdline()]

        wait_for(exporters)
        time.sleep(1)
        (exporter,), children = exporters(), family.children(recursive=True)
        for victim in {family, *children} - {exporter}:
            victim.kill()
    wait_for(lambda: not exporter.is_running() or exporter.status() == psutil.STATUS_ZOMBIE)
    assert copied.verdict("tiny") == "incomplete"
    assert_recovers(copied)


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "filled"), [("-n0", "cache"), ("-n2", "reports")])
def test_no_room_to_write(copied, workers, filled):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))

    shutil.rmtree(copied.reports / "tiny/model")
    cold = {"QUALIFY_CACHE": str(copied.root / ".cache")} if filled == "cache" else {}
    result = copied.pytest(workers, env=cold, preexec_fn=limit)
    assert result.returncode == 1 and "Traceback" not in result.stdout
    assert copied.verdict("tiny") == "incomplete"
    assert_recovers(copied)


@pytest.mark.slow
def test_two_runs_at_once_then_a_corrupted_cache(copied, own_cache):
    runs = [copied.start("pytest") for _ in range(2)]
    outputs = [run.communicate()[0] for run in runs]
    assert [run.returncode for run in runs] == [0, 0], outputs
    assert "".join(outputs).count("tiny: exporting") == 1
    good = copied.signoff("tiny")["files"]["model/model.onnx"]
    for path in [*own_cache.glob("*/model/model.onnx"), *own_cache.glob("*/*.npz")]:
        data = bytearray(path.read_bytes())
        data[len(data) // 2] ^= 0x55
        path.write_bytes(data)
    assert_recovers(copied)
    assert copied.signoff("tiny")["files"]["model/model.onnx"] == good


def replace_keeping_time(target, source):
    before = target.stat()
    shutil.copyfile(source, target)
    os.utime(target, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.slow
@pytest.mark.parametrize("replaced", ["model.safetensors", "model.onnx"])
def test_file_replaced_under_the_same_name_and_time(project, checkpoints, tmp_path, replaced):
    mine = shutil.copytree(checkpoints["modernbert"], project.root / "mine")
    catalogue.eager(mine, mine / "model.onnx")
    project.models({"tiny": classifier("mine", onnx="mine/model.onnx")})
    before = {path: path.read_bytes() for path in mine.iterdir()}
    assert project.pytest().returncode == 0
    assert {path: path.read_bytes() for path in mine.iterdir()} == before

    catalogue.nudged(mine, "classifier.weight").save_pretrained(tmp_path)
    catalogue.eager(tmp_path, tmp_path / "model.onnx")
    replace_keeping_time(mine / replaced, tmp_path / replaced)
    assert project.pytest().returncode == 1
    assert project.verdict("tiny") == "rejected"


@pytest.mark.slow
def test_file_changed_during_the_run(copied, workers):
    shutil.copytree(copied.reports / "tiny/model", copied.root / "mine")
    copied.write("test_extra.py", "def test_x(export): open(export.path, 'ab').write(b' ')")
    assert copied.pytest(workers, "--onnx=mine/model.onnx").returncode == 1
    assert copied.verdict("tiny") == "incomplete"
    assert "changed while it was being tested" in copied.told("tiny")


@pytest.mark.slow
def test_checkpoint_saved_again_during_the_run(copied, checkpoints):
    shutil.copytree(checkpoints["modernbert"], copied.root / "mine")
    copied.write(
        "test_extra.py",
        """
        import os

        def test_x(export):
            os.utime("mine/model.safetensors")
            export.compare(["a text that no run has cached"])
        """,
    )
    assert copied.pytest("--checkpoint=mine").returncode == 1
    assert copied.verdict("tiny") == "incomplete"
    assert "changed during the run" in copied.told("tiny")


HIDDEN = {
    "inherited": "class Shared:\n def test_x(self, export): ...\nclass TestMine(Shared): ...",
    "through-a-plugin": "def test_x(wrapped): ...",
    "marked": "import pytest\npytestmark = pytest.mark.model('t*')\ndef test_x(): ...",
}


@pytest.mark.parametrize("how", HIDDEN)
def test_regression_test_is_found_by_reading(project, how):
    project.write("helpers.py", "import pytest\n@pytest.fixture\ndef wrapped(export): ...")
    project.write("tests/build/models.toml", "")
    project.write("tests/build/test_r.py", HIDDEN[how])
    (found,) = written_tests(project.root, [])
    assert found.name == ("TestMine::test_x" if how == "inherited" else "test_x")


@pytest.mark.slow
@pytest.mark.parametrize("megabytes", [330, 450])
def test_memory_runs_out(copied, own_cache, megabytes):
    def limit():
        resource.setrlimit(resource.RLIMIT_DATA, (megabytes * 10**6,) * 2)

    # OpenBLAS tries again for ever if memory runs out while it loads, so it loads first.
    copied.write("conftest.py", "import scipy.linalg")
    result = copied.pytest(preexec_fn=limit)
    assert (
        result.returncode and "INTERNALERROR" not in result.stdout and "`axes`" not in result.stdout
    )
    assert copied.verdict("tiny") == "incomplete"
