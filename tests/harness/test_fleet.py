"""One bundle on several modules, copied there and back by hand, and what the host knows of them."""

import json
import os
import shutil
import subprocess

import pytest
from fixed_models import entry
from in_process import judge
from jetsons import AGX, NANO, PYTHON, jetson_environment
from project import classifier

from qualify import Entry
from qualify.builder.host_build import builder_gpu
from qualify.candidate.memory_fit import memory_findings
from qualify.cli.main import main
from qualify.config.models_file import ModelsFile
from qualify.config.targets import load_targets
from qualify.errors import ConfigError
from qualify.evidence import EngineBuild
from qualify.graph.outline import Footprint
from qualify.portable.modules import module_of

slow = pytest.mark.slow
THOR = "agx-thor-128gb"


class Team:
    """A project whose bundle is carried to its Jetsons by hand."""

    def __init__(self, project, checkpoint, folder, capsys):
        self.project, self.bundle = project, project.reports / "tiny"
        self._checkpoint, self._folder, self._capsys = checkpoint, folder, capsys

    def sign(self, *args, **keys):
        keys = {"target": "jetpack-5.1"} | keys
        run = self.project.models({"tiny": classifier(self._checkpoint, **keys)}).pytest(*args)
        assert run.returncode == 0, run.stdout
        return " ".join(run.stdout.split())

    def carry_to(self, module):
        there = self._folder / module / "tiny"
        shutil.rmtree(there, ignore_errors=True)
        return shutil.copytree(self.bundle, there)

    def replay(self, module, *args, status=0, **options):
        """As with `scp -r`, both ways. Returns the result."""
        there = self.carry_to(module)
        environment = os.environ | jetson_environment(there.parent, module, **options)
        command = [PYTHON, there / "replay.pyz", "--runtime=tensorrt", *args]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        if status == 2:
            return done.stderr
        shutil.copytree(there / "device", self.bundle / "device", dirs_exist_ok=True)
        return json.loads((self.bundle / "device" / module / "signoff.json").read_text())

    def run(self, command, *args, status=0, bundle=None):
        found = main([command, str(bundle or self.bundle), *map(str, args)])
        printed = "".join(self._capsys.readouterr())
        assert found == status, printed
        return " ".join(printed.split())


@pytest.fixture
def team(copied, checkpoints, tmp_path, capsys):
    return Team(copied, checkpoints["modernbert"], tmp_path, capsys)


def test_second_modules_result_does_not_replace_the_first(team, tmp_path):
    team.replay(NANO, status=1, scale=1.01)
    team.replay(AGX)
    assert f"{NANO}: the device's verdict is rejected" in team.run("verify", status=1)
    team.replay(NANO, scale=1.00000001)
    told = team.run("verify", "--require-device")
    assert f"passed on {NANO}" in told and f"passed on {AGX}" in told
    team.run("verify", "--engine", team.bundle / "device/model.engine")
    page = (team.bundle / "report.html").read_text()
    assert all(text in page for text in (NANO, AGX, "15W (mode 0)"))
    assert f"power mode {AGX} 15W" in team.run("compare", team.bundle)
    package = "package", "--for=triton", "--out", tmp_path / "out"
    assert "Pass --module" in team.run(*package, status=1)
    team.run(*package, "--module", AGX)
    plan = (tmp_path / "out/tiny/1/model.plan").read_bytes()
    engines = [(team.bundle / "device" / own / "model.engine").read_bytes() for own in (AGX, NANO)]
    assert plan == engines[0] != engines[1]


@pytest.mark.slow
def test_stale_copy_or_another_jetpack_does_not_lift_a_rejection(team, tmp_path):
    team.replay(NANO)
    stale = team.carry_to(AGX)
    team.replay(NANO, status=1, scale=1.01)
    shutil.copytree(stale / "device", team.bundle / "device", dirs_exist_ok=True)
    assert f"{NANO} rejected this file" in team.run("verify", status=1)
    team.replay(NANO, l4t="36.3.0")
    team.run("verify", status=1)
    team.replay(NANO)
    team.run("verify", "--require-device")


@pytest.mark.slow
def test_jetson_that_does_not_tell_its_module_is_known_by_its_memory(team):
    container = {"patch": "files = {k: v for k, v in files.items() if 'tree' not in k}"}
    team.replay(AGX)
    team.replay(NANO, "--module", NANO, **container)
    team.replay(NANO, status=1, scale=1.01, **container)
    team.replay(AGX, **container)
    assert "a Jetson rejected this file" in team.run("verify", status=1)
    team.replay(NANO, "--module", NANO, **container)
    team.run("verify", "--require-device")


@slow
def test_rejection_follows_the_file_to_another_name(team, checkpoints):
    team.replay(NANO, status=1, scale=1.01)
    renamed = {"other": classifier(checkpoints["modernbert"], target="jetpack-5.1")}
    assert "rejected this file" in team.project.models(renamed).pytest().stdout


@slow
def test_later_rejection_bars_an_earlier_bundle_of_the_file_until_it_is_lifted(team):
    team.replay(NANO)
    team.sign("--sweep-seed=1")
    (earlier,) = (device.parent for device in team.project.reports.glob("_earlier/*/*/device"))
    team.run("verify", "--require-device", bundle=earlier)
    team.replay(NANO, status=1, scale=1.01)
    assert "in another bundle" in team.run("verify", bundle=earlier, status=1)
    team.replay(NANO)
    team.run("verify", "--require-device", bundle=earlier)


@slow
def test_engine_that_does_not_load_says_nothing_of_the_file(team, tmp_path):
    (tmp_path / "other.engine").write_bytes(b"built for another machine")
    result = team.replay(NANO, "--engine", tmp_path / "other.engine", status=1)
    assert result["verdict"] == "incomplete"
    assert "build it on this device" in result["reasons"][0]
    team.run("verify")


@slow
def test_each_module_of_the_fleet_must_pass_within_its_own_budget(team):
    team.sign(modules=[NANO, AGX], budget={"memory_mb": 1, AGX: {"memory_mb": 1e6}})
    team.replay(AGX)
    assert f"{NANO}: there is no device result" in team.run("verify", "--require-device", status=1)
    engine = team.bundle / "device" / AGX / "model.engine"
    team.run("verify", "--engine", engine, status=1)
    team.run("verify", "--engine", engine, "--module", AGX)
    shutil.copytree(engine.parent, team.bundle / "device" / NANO)
    assert "another machine" in team.run("verify", "--require-device", status=1)
    assert "budget.memory_mb is 1" in team.replay(NANO, status=1)["reasons"][0]
    assert "Leave the option out" in team.replay(NANO, "--module", AGX, status=2)
    team.sign(modules=[AGX], budget={"memory_mb": 1e6})
    team.run("verify")  # It no longer ships to the module that rejected it.


@slow
def test_rejection_stands_until_that_module_passes_the_cases_that_failed(team):
    team.replay(AGX)
    failed = team.replay(NANO, status=1, scale=1.01)
    stands = f"{NANO} rejected this file"
    assert stands in team.sign("--sweep-seed=1")
    cases = {f"case[{name[6:-4]}]" for name in team.project.signoff("tiny")["files"]}
    assert {test["name"] for test in failed["tests"] if test["outcome"] == "failure"} - cases <= {
        "agreement"
    }
    team.project.write("samples.txt", "one more sample")
    team.sign(samples="samples.txt")
    shutil.rmtree(team.project.reports / "_earlier")  # The sign-off alone must know.
    assert stands in team.run("verify", status=1)
    team.replay(AGX)
    team.replay(NANO, status=1, no_gpu=1)
    assert stands in team.run("verify", status=1)
    team.replay(NANO)
    team.run("verify", "--require-device")
    assert stands not in team.sign("--sweep-seed=2")
    team.run("verify")


@slow
def test_older_pass_does_not_lift_a_rejection_and_another_file_is_free_of_it(team):
    team.sign()
    team.replay(NANO)
    team.sign(budget={"latency_ms": 1e-9})
    team.replay(NANO, status=1)
    assert "device/ is kept" in team.sign()
    assert "rejected this file" in team.run("verify", status=1)
    team.sign(opset=15)
    team.run("verify")


@pytest.mark.slow
def test_gpu_memory_counts_where_the_resident_size_misses_it(team):
    gigabyte = {"activation_bytes": 2**30}
    on_orin, on_thor = team.replay(NANO, **gigabyte), team.replay(THOR, **gigabyte)
    assert 1024 < on_orin["gpu_memory_mb"] == on_orin["peak_memory_mb"] < on_thor["peak_memory_mb"]


@pytest.mark.parametrize(
    ("board", "compatible", "gigabytes", "name"),
    [
        ("NVIDIA Jetson Orin Nano Developer Kit", "", 7.4, NANO),
        ("NVIDIA Jetson Orin Nano Developer Kit", "", 3.6, "orin-nano-4gb"),
        ("NVIDIA Orin Nano Developer Kit", "nvidia,p3768-0000+p3767-0000", 15.3, "orin-nx-16gb"),
        ("Jetson AGX Orin Developer Kit", "nvidia,p3701-0000 nvidia,tegra234", 61.3, AGX),
        ("A carrier board", "nvidia,tegra234", 29.9, "agx-orin-32gb"),
        ("A carrier board", "nvidia,tegra234", 7.4, None),
        ("A carrier board", "nvidia,p3767-0005-super", 0, NANO),
        ("NVIDIA Jetson Nano Developer Kit", "", 3.9, "nano-4gb"),
        ("", "", 7.4, None),
    ],
)
def test_module_is_told_from_the_device_tree_and_the_memory(board, compatible, gigabytes, name):
    assert getattr(module_of(board, compatible, gigabytes), "name", None) == name


@pytest.mark.parametrize(
    ("keys", "told"),
    [
        ({"modules": ["orin-nano"]}, "Write orin-nano-4gb or orin-nano-8gb"),
        ({"modules": [NANO], "target": "jetpack-7.0"}, "does not run jetpack-7.0"),
        ({"modules": [NANO], "target": None}, "there is no `target`"),
        ({"modules": [NANO], "budget": {AGX: {"latency_ms": 1}}}, "is not in `modules`"),
        ({"modules": [NANO], "budget": {NANO: {"latency": 1}}}, "latency_ms"),
    ],
)
def test_mistake_in_the_fleet_is_named(project, keys, told):
    keys = {key: own for key, own in ({"target": "jetpack-6.2"} | keys).items() if own}
    project.models({"m": classifier("c", **keys)})
    with pytest.raises(ConfigError, match=told):
        ModelsFile(project.root / "models.toml")


@pytest.mark.parametrize(
    ("target", "modules", "precision", "gpu"),
    [
        ("jetpack-6.2", [], "fp16", "SM86"),
        ("jetpack-7.0", [], "fp16", "SM120"),
        ("jetpack-7.2", [], "fp16", "SM86"),
        ("jetpack-7.2", [], "fp8", "SM120"),
        ("jetpack-7.2", [AGX, THOR], "fp16", "SM86"),
        ("jetpack-7.2", [THOR], "fp16", "SM120"),
    ],
)
def test_modules_choose_the_builders_gpu(tmp_path, target, modules, precision, gpu):
    profile = load_targets({}, tmp_path)[target]
    found = Entry(name="m", file=tmp_path, modules=modules, profile=profile)
    assert builder_gpu(found, precision) == gpu


def test_builders_memory_figures_replace_the_estimate_unless_it_built_only_a_part(tmp_path):
    fleet = Entry(name="m", file=tmp_path, modules=[NANO, AGX])
    estimate = Footprint(2**20, 8 * 2**30, {}, 0, {}, {"batch": 1})

    def fatal(built):
        return [own.text for own in memory_findings(fleet, estimate, built) if own.fatal]

    (text,) = fatal(None)
    assert NANO in text and "8 GB of activations" in text
    assert not fatal(EngineBuild("", "", 1, weight_bytes=1))
    assert fatal(EngineBuild("", "", 1, weight_bytes=1, left_out=["NonZero"])) == [text]


@slow
def test_model_that_cannot_fit_a_module_is_rejected_on_the_host(tmp_path):
    keys = entry(tmp_path, "Policy", target="jetpack-6.2")
    found = judge(tmp_path, True, **keys, modules=[NANO])
    assert found.verdict == "qualified", found.told
    built = json.loads((found.bundle / "signoff.json").read_text())["engine_build"]
    too_little = built["weight_bytes"] / 2**30
    found = judge(tmp_path, True, **keys, memory_gb=too_little)
    assert found.verdict == "rejected" and "NVIDIA's builder plans" in found.told
