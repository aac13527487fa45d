"""`qualify.check`, saved models and lone files, from end to end."""

import json
import subprocess
import sys
import tomllib
import warnings
from unittest import mock

import numpy as np
import onnx
import plain_modules
import pytest
import torch
from in_process import judge
from plain_modules import Cloud, Stereo, classifier
from torch import nn

from qualify import CheckError, Output, Task
from qualify.cli.main import main
from qualify.one_call import check as one_call

slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def in_a_project(tmp_path, monkeypatch):
    torch.manual_seed(0)
    (tmp_path / ".git").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])


def written(name="m"):
    with open("models.toml", "rb") as file:
        return tomllib.load(file)["models"][name]


def saved(model, inputs, **keys):
    """The entry that `check` writes. It learns in this process, and runs no pytest."""
    with (
        mock.patch.object(one_call, "in_a_child", lambda _, work, *given: work(*given)),
        mock.patch.object(one_call, "_judge"),
    ):
        one_call.check(model, inputs, name="m", **keys)
    return written()


def without_target(entry):
    return {key: value for key, value in entry.items() if key not in ("target", "runtime")}


def exported(path, model, example, axes=None):
    with warnings.catch_warnings(action="ignore"):
        names = [f"in{at}" for at in range(len(example))]
        dynamic = dict(zip(names, axes or ()))
        torch.onnx.export(
            model.eval(), example, path, dynamo=False, input_names=names, dynamic_axes=dynamic
        )
    return str(path)


class Changed(nn.Module):
    def __init__(self, model, call):
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *tensors):
        return self.call(self.model, *tensors)


def policy(model, actions, timestep, image, state):
    return model(actions, timestep, {"image": image, "state": state}, 1.5)


BATCH, PICTURE = {0: "n"}, {2: "h", 3: "w"}
# For each network: how an export calls it, a fault that a trace would hide, and its dynamic axes.
FILES = {
    "Policy": (
        policy,
        lambda model, actions, timestep, *obs: policy(model, actions, timestep.clamp(max=20), *obs),
        [BATCH, {}, BATCH, BATCH],
    ),
    "Stereo": (
        lambda model, left, right: model(left, right),
        lambda model, left, right: model(left, right * (torch.ones_like(right).cumsum(3) <= 40)),
        [PICTURE, PICTURE],
    ),
    "Cloud": (
        lambda model, points: model(points),
        lambda model, points: (model(points[:256])[0], model(points)[1]),
        [BATCH],
    ),
    "Chooser": (
        lambda model, candidates, valid: model(candidates.clone(), valid),
        lambda model, candidates, valid: model(candidates.clone(), valid | ~valid),
        [{0: "n", 1: "k"}] * 2,
    ),
}


@slow
@pytest.mark.parametrize("name", FILES)
def test_healthy_file_qualifies_and_a_broken_one_is_rejected(tmp_path, name):
    model, (right, wrong, axes) = getattr(plain_modules, name)(), FILES[name]
    calls = model.calls()
    entry = without_target(saved(model, calls))
    example = tuple(x for x in torch.utils._pytree.tree_leaves(calls[1]) if torch.is_tensor(x))
    for call, verdict in ((wrong, "rejected"), (right, "qualified")):
        file = exported(tmp_path / f"{verdict}.onnx", Changed(model, call), example, axes)
        found = judge(tmp_path, True, **entry, onnx=file)
        assert found.verdict == verdict, found.told
        assert "could not be diagnosed" not in found.told
    replay = [sys.executable, found.bundle / "replay.pyz", "--provider", "cpu"]
    assert subprocess.run(replay).returncode == 0


@slow
@pytest.mark.parametrize("name", ["Tagger", "Fusion", "Graph"])
def test_own_export_qualifies(tmp_path, name):
    model = getattr(plain_modules, name)()
    found = judge(tmp_path, **without_target(saved(model, model.calls())))
    assert found.verdict == "qualified", found.told


SCRIPT = """
import torch, qualify

class Grasp(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body = torch.nn.Sequential(torch.nn.Linear(6, 32), torch.nn.BatchNorm1d(32))
        self.head = torch.nn.Linear(32, 3)

    def forward(self, pose):
        return self.head(self.body(pose).relu())

torch.manual_seed(0)
model = Grasp().double()
with qualify.record(model) as calls:
    for size in (2, 8, 8, 8):
        model(torch.randn(size, 6).double())
before, random = {n: t.clone() for n, t in model.state_dict().items()}, torch.get_rng_state()
options = {"decisions": {"output": "argmax"}, "labels": ["a", "b", "c"]}
result = qualify.check(model, calls, name="grasp", precision="fp16", options=options)
assert model.training and model.head.weight.dtype == torch.float64
assert all(before[n].equal(t) for n, t in model.state_dict().items())
assert random.equal(torch.get_rng_state())
print("RESULT", result.verdict, result.bundle.name)
torch.save({"state_dict": {f"net.{n}": -t for n, t in before.items() if "head" in n}}, "head.pt")
torch.save(before | {"head.bias": torch.tensor([99.0, 0, 0])}, "retrained.pt")
"""


@slow
def test_class_from_a_script_is_judged_again_without_it(project):
    script = project.write("test_grasp.py", SCRIPT)  # pytest would collect a file of this name.
    project.write("test_other.py", "def test_unrelated(): assert False")
    run = subprocess.run(
        [sys.executable, script], cwd=project.root, env=project.env, capture_output=True, text=True
    )
    assert "RESULT qualified grasp" in run.stdout, run.stdout + run.stderr
    assert "pose    float32 [batch, 6]" in run.stdout and "2 to 8" in run.stdout
    page = (project.reports / "grasp/report.html").read_text()
    assert "Errors over the inputs" in page and "Shapes tested" not in page
    signoff = project.signoff("grasp")
    assert sum(count for _, count in signoff["error_spread"]) == signoff["inputs"]["distinct"]

    script.unlink()
    regression = """
        import torch
        def test_first_class_wins(export):
            assert export.predict([torch.zeros(6), {"pose": [[1.0] * 6]}]) == ["a", "a"]
    """
    project.write("test_other.py", regression)
    assert project.pytest("--model=grasp", "--checkpoint=retrained.pt").returncode == 0
    project.pytest("--model=grasp", "--checkpoint=head.pt", "-x")
    project.assert_rejected("grasp", "lacks weights", "body.0.weight")


@slow
def test_loader_with_labels_gets_one_screen(project):
    script = """
        import torch, qualify
        data = torch.utils.data.TensorDataset(torch.zeros(8, 4), torch.zeros(8).long())
        qualify.check(torch.nn.Linear(4, 2), torch.utils.data.DataLoader(data, 4))
    """
    command = [sys.executable, project.write("script.py", script)]
    run = subprocess.run(command, cwd=project.root, env=project.env, capture_output=True, text=True)
    assert run.returncode == 1 and "Traceback" not in run.stderr
    assert "(batch[0] for batch in loader)" in run.stderr
    assert [path.name for path in project.root.iterdir()] == ["script.py"]


def test_labels_that_the_model_turns_into_a_loss_are_refused():
    class Trained(nn.Linear):
        def forward(self, x, targets=None):
            y = super().forward(x)
            return y, None if targets is None else nn.functional.cross_entropy(y, targets)

    with pytest.raises(CheckError, match="given targets, the model computes a loss"):
        saved(Trained(4, 2), [(torch.randn(3, 4), torch.zeros(3).long())])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_entry_is_rewritten_until_a_person_edits_it(tmp_path, encoding):
    file, calls = tmp_path / "models.toml", [torch.randn(2, 4)]
    others = '# Mine.\r\n[models.other]\r\ncheckpoint = "x"\r\ntask = "ctc"\r\n'
    file.write_bytes(others.encode(encoding))
    for precision in ("fp32", "fp16"):
        with mock.patch(f"{__name__}.written"):
            saved(nn.Linear(4, 2), calls, precision=precision)
    text = file.read_bytes().decode(encoding)
    assert text.startswith(others) and text.count("[models.m]") == 1 and "fp32" not in text

    edited = (text + "opset = 17\r\n").encode(encoding)
    file.write_bytes(edited)
    with mock.patch(f"{__name__}.written"):
        saved(nn.Linear(4, 5), calls, precision="fp16")
    assert torch.load("recorded/m/model.pt", weights_only=False).out_features == 5
    for keys, told in (({"precision": "int8"}, "was edited"), ({"name": "other"}, "is yours")):
        with pytest.raises(CheckError, match=told):
            one_call.check(nn.Linear(4, 2), calls, **{"name": "m"} | keys)
    with pytest.raises(CheckError, match="does not fit these calls"):
        saved(nn.Linear(6, 2), [torch.randn(2, 6)])
    assert file.read_bytes() == edited


@pytest.mark.parametrize(
    ("keys", "told"),
    [
        ({"presicion": "fp16"}, "Did you mean 'precision'"),
        ({"axes": {"batch": (8, 1)}}, "the range is reversed"),
        ({"onnx": "lost.onnx"}, "lost.onnx is not a file"),
        ({"checkpoint": "x"}, "does not apply"),
    ],
)
def test_bad_key_changes_nothing(tmp_path, keys, told):
    with pytest.raises(CheckError, match=told):
        saved(nn.Linear(4, 2), [torch.randn(2, 4)], **keys)
    assert [path.name for path in tmp_path.iterdir()] == [".git"]


def save_as(kind, model, path):
    example = torch.randn(2, 3, 16, 16)
    if kind == "program":
        batch = {0: torch.export.Dim("batch", min=1, max=6)}
        program = torch.export.export(model, (), {"input": example}, dynamic_shapes=[batch])
        torch.export.save(program, path)
    elif kind == "pickled":
        torch.save({"epoch": 3, "model": model}, path)
    else:
        with warnings.catch_warnings(action="ignore"):
            script = (
                torch.jit.trace(model, example) if kind == "traced" else torch.jit.script(model)
            )
            script.save(path)


@slow
@pytest.mark.parametrize("kind", ["program", "traced", "scripted", "pickled"])
def test_saved_model_runs_with_no_code(tmp_path, capsys, kind):
    model, file = classifier().eval(), "m.pt2" if kind == "program" else "m.pt"
    save_as(kind, model, file)
    assert main(["init", file]) == 0
    assert "wrote trust_remote_code = true" in capsys.readouterr().out
    entry = without_target(written())
    found = judge(tmp_path, **entry)
    assert found.verdict == "qualified", found.told
    assert ("itself traced" in found.caveats) == (kind != "pickled")
    shape = json.loads((found.bundle / "interface.json").read_text())["parts"]["model"]["inputs"]
    wanted = {"program": ["batch", 3, 16, 16], "traced": [2, 3, 16, 16]}
    assert shape[0]["shape"] == wanted.get(kind, [1, 3, 224, 224])
    assert ("was guessed" in found.caveats) == (kind not in wanted)

    wrong = Changed(model, lambda model, x: model(x.clamp(max=2.5)))
    example = torch.zeros([2 if size == "batch" else size for size in shape[0]["shape"]])
    found = judge(tmp_path, True, **entry, onnx=exported("w.onnx", wrong, (example,), [BATCH]))
    assert found.verdict == "rejected" and "could not be diagnosed" not in found.told


class Payload:
    def __reduce__(self):
        return open, ("ran", "w")


def test_pickle_runs_only_when_the_entry_opts_in(tmp_path):
    torch.save({"model": nn.Linear(2, 2), "extra": Payload()}, "m.pt")
    assert main(["init", "m.pt"]) == 0
    found = judge(tmp_path, **written() | {"trust_remote_code": False})
    assert found.verdict == "incomplete" and "trust_remote_code = true" in found.told
    assert not list(tmp_path.rglob("ran"))


def test_bare_weights_are_sent_to_check(tmp_path, capsys):
    torch.save(nn.Linear(2, 2).state_dict(), "m.pt")
    assert main(["init", "m.pt"]) == 4
    assert "qualify.check(model, inputs" in capsys.readouterr().err
    assert not (tmp_path / "models.toml").exists()


@slow
@pytest.mark.parametrize("fault", ["", "operator", "sizes"])
def test_lone_file_is_rejected_or_incomplete(tmp_path, fault):
    layers = [nn.Flatten(), nn.Linear(3 * 64, 2)] if fault == "sizes" else classifier()
    exported("m.onnx", nn.Sequential(*layers), (torch.zeros(1, 3, 8, 8),), [{0: "batch"} | PICTURE])
    file = onnx.load("m.onnx")
    if fault == "operator":
        relu = next(node for node in file.graph.node if node.op_type == "Relu")
        relu.op_type = "Bernoulli"  # onnxruntime has it, and TensorRT does not.
    onnx.save(file, "m.onnx")
    assert main(["init", "m.onnx"]) == 0
    found = judge(tmp_path, True, **written())
    assert found.verdict == ("incomplete" if fault in ("", "sizes") else "rejected"), found.told
    assert "nothing to compare with" in found.told
    signoff = json.loads((found.bundle / "signoff.json").read_text())
    if not fault:
        assert signoff["engine_build"]["engine_bytes"] and signoff["target"]["checks"]
    if fault == "sizes":
        assert "the file does not run batch 1, h 256, w 256" in found.told


class Points(Task):
    inputs = {"points": ("points", None)}
    outputs = {"kind": Output(()), "parts": Output(("points",))}
    axes = {"points": (1, 300)}
    labels = ["car", "tree", "wall"]

    def load(self):
        model = Cloud()
        model.load_state_dict(torch.load(self.checkpoint))
        return model

    def generate(self, sizes, content, rng):
        return {"points": rng.standard_normal((sizes["points"], 4), np.float32)}


@slow
def test_custom_task_without_a_batch_axis_is_scored_on_npz_files(tmp_path):
    model = Cloud()
    torch.save(model.state_dict(), "cloud.pt")
    (tmp_path / "scans").mkdir()
    for at, size in enumerate((7, 90, 200, 31)):
        points = torch.randn(size, 4)
        label = (int(model(points)[0].argmax()) + (at == 0)) % 3
        np.savez(f"scans/{at}.npz", points=points.double(), label=label)
    keys = {"checkpoint": "cloud.pt", "task": f"{__name__}:Points", "samples": "scans"}
    found = judge(tmp_path, **keys, min_accuracy=0.7)
    assert found.verdict == "qualified", found.told
    signoff = json.loads((found.bundle / "signoff.json").read_text())
    assert signoff["accuracy"]["onnx"] == 0.75
    assert signoff["replay"]["profile"]["points"] == {
        "min": [1, 4],
        "opt": [90, 4],
        "max": [300, 4],
    }

    np.savez("scans/4.npz", xyz=np.zeros((3, 4)), colour=np.zeros(3))
    assert "4.npz does not fit the model: it holds xyz, colour" in judge(tmp_path, **keys).told
    (tmp_path / "scans/4.npz").write_bytes(b"PK\3\4")
    assert "4.npz cannot be read: it is damaged" in judge(tmp_path, **keys).told


@slow
def test_npz_file_may_hold_a_whole_batch(tmp_path):
    torch.save(model := Stereo(), "m.pt")
    left, right = torch.rand(2, 5, 3, 16, 24)
    np.savez("pairs.npz", right=right, left=left)
    assert main(["init", "m.pt", "--samples", "pairs.npz"]) == 0
    file = exported("m.onnx", model, (left, right))
    found = judge(tmp_path, **without_target(written()), onnx=file)
    assert found.verdict == "qualified", found.told
    assert json.loads((found.bundle / "signoff.json").read_text())["samples"]["used"] == 5
