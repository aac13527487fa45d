"""The native runner, against the double as each version. None of this runs on hardware."""

import ast
import ctypes
import enum
import importlib
import inspect
import json
import os
import shlex
import shutil
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
from doubles import FOLDER, VERSIONS, cudart, engine_settings, tensorrt_environment, user_engine

from qualify.portable.runners import cuda, tensorrt_builder, tensorrt_module
from qualify.portable.runners.build import Build
from qualify.portable.runners.runner import RuntimeFault
from qualify.portable.runners.tensorrt import TensorRTRunner, build_engine, installed_version

RUNNERS = Path(cuda.__file__).parent
GRAPHS = {
    "masked": """(int64[b, s] ids, float[b, s] mask) => (float[b, s] y, int64[b, s] twice) {
        cast = Cast<to=1>(ids)  y = Mul(cast, mask)  twice = Add(ids, ids) }""",
    "static": "(float[2, 3] x, float gain) => (float[2, 3] y) { y = Mul(x, gain) }",
    "image": "(float[h, w] x) => (float[h, w] y) { y = Neg(x) }",
    "nonzero": "(float[n] x) => (int64[1, k] at, float[n] y) { at = NonZero(x)  y = Neg(x) }",
    "half": """(float16[2] x) => (float16[2] y, int64[1] at) <int64[1] k = {1}> {
        wide = Cast<to=1>(x)  square = Mul(wide, wide)  top, at = TopK(square, k)
        place = Cast<to=7>(top)  y = Cast<to=10>(square) }""",
    "int8": """(float[2] x) => (float[2] y) <float scale = {0.5}, int8 zero = {0}> {
        q = QuantizeLinear(x, scale, zero)  y = DequantizeLinear(q, scale, zero) }""",
    "sizes": "(float[n] x) => (float[n] y, int64[1] size) { y = Neg(x)  size = Shape(x) }",
    "reshape": "(float[4] x, int64[2] to) => (float[a, b] y) { y = Reshape(x, to) }",
}


def span(least, most, *names):
    return {name: {"min": least, "opt": least, "max": most} for name in names}


MASKED = Build(span([1, 1], [4, 8], "ids", "mask"))
NONZERO = Build(span([0], [64], "x"))


def masked(*shape):
    return {"ids": np.arange(np.prod(shape)).reshape(shape), "mask": np.full(shape, 0.5)}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Each node is named after its first output."""
    folder = tmp_path_factory.mktemp("graphs")
    for name, text in GRAPHS.items():
        model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> g {text}')
        for node in model.graph.node:
            node.name = node.output[0]
        onnx.save(model, folder / f"{name}.onnx")
    return {name: folder / f"{name}.onnx" for name in GRAPHS}


def forget_tensorrt():
    for name in [name for name in sys.modules if name.split(".")[0] == "tensorrt"]:
        del sys.modules[name]


@pytest.fixture(params=VERSIONS)
def version(request, monkeypatch):
    """This process sees the double as each version in turn, and must leak nothing on the GPU."""
    for name, value in tensorrt_environment(request.param).items():
        monkeypatch.setenv(name, value)
    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.setattr(cuda, "_NAMES", ("libcudart.so.absent", str(cudart())))
    monkeypatch.setattr(cuda, "_TOOLKIT", "")
    forget_tensorrt()
    live = ctypes.CDLL(cudart()).standInLive
    before = live()
    yield request.param
    forget_tensorrt()
    assert live() == before


@pytest.fixture
def trt(version):
    return importlib.import_module("tensorrt")


@pytest.fixture
def switch(version, monkeypatch):
    return lambda name, value: monkeypatch.setenv(f"TENSORRT_DOUBLE_{name.upper()}", str(value))


@pytest.fixture
def built(version, models):
    return lambda name, build=None: build_engine(models[name], build or Build(), lambda line: None)


def running(engine):
    return closing(TensorRTRunner(engine))


def test_every_shape_gives_the_files_outputs(version, built):
    assert installed_version() == VERSIONS[version]
    with running(built("masked", MASKED)) as runner:
        assert runner.description == f"TensorRT {VERSIONS[version]}"
        assert (runner.inputs, runner.outputs) == (["ids", "mask"], ["y", "twice"])
        feeds = [masked(1, 1), masked(4, 8), {k: v.T for k, v in masked(3, 2).items()}]
        for feed, outputs in zip(feeds, list(map(runner.run, feeds))):
            assert outputs["y"].tolist() == (feed["ids"] / 2).tolist()
            assert outputs["twice"].tolist() == (feed["ids"] * 2).tolist()


def test_buffers_are_reused_and_closing_is_final(built):
    made = ctypes.CDLL(cudart()).standInMade
    with running(built("masked", MASKED)) as runner:
        runner.run(masked(4, 8))
        before = made()
        runner.run(masked(2, 2))
        assert made() == before
    runner.close()
    with pytest.raises(RuntimeFault, match="closed"):
        runner.run(masked(1, 1))


def test_int64_never_wraps(version, built):
    feed = {"ids": np.array([[2**31]]), "mask": np.ones((1, 1))}
    with running(built("masked", MASKED)) as runner:
        if version.startswith("8"):
            with pytest.raises(RuntimeFault, match=r"ids holds 2147483648.*int32"):
                runner.run(feed)
        else:
            assert runner.run(feed)["twice"].item() == 2**32


def test_data_dependent_and_empty_outputs(built):
    with running(built("nonzero", NONZERO)) as runner:
        for values in ([0, 0], [0, 3, 0, 1], [1] * 64, [], [2]):
            outputs = runner.run({"x": np.array(values)})
            assert outputs["at"].tolist() == [np.flatnonzero(values).tolist()]
            assert outputs["y"].shape == (len(values),)


def test_memory_running_out_inside_the_allocator(built, switch):
    with running(built("nonzero", NONZERO)) as runner:
        runner.run({"x": np.zeros(64)})
        switch("largest_buffer", 100)
        with pytest.raises(RuntimeFault, match=r"out of memory\. at needs"):
            runner.run({"x": np.ones(64)})
        assert runner.run({"x": np.ones(2)})["at"].tolist() == [[0, 1]]


def test_a_static_engine_with_a_scalar_input(built):
    with running(built("static")) as runner:
        assert runner.run({"x": np.ones((2, 3)), "gain": np.array(3)})["y"].sum() == 18
        assert runner.uncovered(span([2, 3], [2, 3], "x")) == []
        assert runner.uncovered({**span([1, 3], [2, 3], "x"), **span([1], [1], "z")}) == [
            "x needs 1x3 to 2x3, but the engine takes only 2x3.",
            "The engine has no input z; it has x, gain.",
        ]
        assert len(runner.uncovered(span([2], [2], "x"))) == 1
        with pytest.raises(RuntimeFault, match="does not take x at 1x3"):
            runner.run({"x": np.ones((1, 3)), "gain": np.array(3)})
        with pytest.raises(RuntimeFault, match="no value for its input gain"):
            runner.run({"x": np.ones((2, 3))})


def test_several_profiles_cover_together_and_each_is_used(version, models):
    profiles = [span([1, 1], [4, 4], "ids", "mask"), span([1, 5], [4, 8], "ids", "mask")]
    with running(user_engine(models["masked"], version, profiles)) as runner:
        assert runner.uncovered(MASKED.profile) == []
        assert runner.uncovered(span([1, 1], [4, 9], "ids")) == [
            "ids needs 1x1 to 4x9, but the engine takes 1x1 to 4x4, or 1x5 to 4x8."
        ]
        for shape in ((2, 8), (2, 4), (1, 5)):
            assert runner.run(masked(*shape))["y"].shape == shape


def test_a_gap_between_profiles_is_found(version, models):
    squares = [span([1, 1], [4, 4], "x"), span([5, 5], [8, 8], "x")]
    with running(user_engine(models["image"], version, squares)) as runner:
        assert len(runner.uncovered(span([1, 1], [8, 8], "x"))) == 1
    short, long = ([1, 1], [4, 4]), ([1, 5], [4, 8])
    crossed = [span(*a, "ids") | span(*b, "mask") for a, b in ((short, long), (long, short))]
    with running(user_engine(models["masked"], version, crossed)) as runner:
        (sentence,) = runner.uncovered(MASKED.profile)
        assert "does not take ids at 1x1 with mask at 1x1" in sentence


@pytest.mark.parametrize(
    ("name", "build"),
    [
        ("masked", replace(MASKED, tf32=True)),
        ("half", Build(has_half=True, full_nodes=["wide", "square"])),
        ("int8", Build(has_int8=True)),
        ("static", Build(engine="fp16")),
    ],
)
def test_the_native_build_is_what_trtexec_is_told(version, built, name, build):
    if (version, build.engine) == ("11", "fp16"):
        with pytest.raises(RuntimeFault, match="--fp16"):
            built(name, build)
        return
    settings = engine_settings(built(name, build))
    told = dict(word.partition("=")[::2] for word in shlex.split(build.trtexec(version)))
    flags = {
        "FP16": "--fp16",
        "INT8": "--int8",
        "OBEY_PRECISION_CONSTRAINTS": "--precisionConstraints",
    }
    assert {*settings["flags"]} - {"TF32"} == {flag for flag in flags if flags[flag] in told}
    assert ("TF32" in settings["flags"]) != ("--noTF32" in told)
    assert settings["strongly_typed"] == ("--stronglyTyped" in told)
    assert ",".join(f"{n}:fp32" for n in settings["pinned"]) == told.get("--layerPrecisions", "")
    assert settings["profiles"] == ([build.profile] if build.profile else [])


def test_integer_outputs_are_never_pinned(version, built):
    engine = built("half", Build(has_half=True, full_nodes=["top", "place", "absent"]))
    assert engine_settings(engine)["pinned"] == (["top"] if version.startswith("8") else [])
    with running(engine) as runner:
        outputs = runner.run({"x": np.array([2.0, 3.0])})
    assert (outputs["y"].dtype, outputs["y"].tolist()) == (np.float16, [4, 9])


def test_an_engine_holds_its_external_weights(version, models, tmp_path):
    model = onnx.load(models["image"])
    model.graph.node[0].CopyFrom(onnx.helper.make_node("Add", ["x", "bias"], ["y"]))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([7]), "bias"))
    onnx.save(
        model, tmp_path / "m.onnx", save_as_external_data=True, location="w", size_threshold=0
    )
    engine = build_engine(tmp_path / "m.onnx", Build(span([1, 1], [1, 1], "x")), print)
    (tmp_path / "w").unlink()
    with running(engine) as runner:
        assert runner.run({"x": np.ones((1, 1))})["y"].item() == 8


def test_builds_differ_and_the_double_can_build_a_wrong_one(built, switch):
    assert built("masked", MASKED) != built("masked", MASKED)
    switch("scale", 4)
    with running(built("masked", MASKED)) as runner:
        assert runner.run(masked(1, 2))["y"].tolist() == [[0, 2]]


def test_ultralytics_prefix_is_skipped_only_if_it_is_json(built):
    engine = built("static")
    with running((9).to_bytes(4, "little") + b'{"a": 12}' + engine) as runner:
        assert runner.outputs == ["y"]
    with pytest.raises(RuntimeFault, match="Magic tag"):
        TensorRTRunner((9).to_bytes(4, "little") + b'{"a": 12\xff' + engine)


def test_engines_that_do_not_load(version, built, models):
    other = user_engine(models["static"], "8.5" if version == "11" else "11")
    for engine, cause in ((b"", "Magic"), (built("static")[:-1], "Magic"), (other, "expecting")):
        with pytest.raises(RuntimeFault, match=f"cannot load the engine.*{cause}.*on this device"):
            TensorRTRunner(engine)


def test_an_output_on_the_host(built):
    with running(built("sizes", NONZERO)) as runner:
        results = [runner.run({"x": np.ones(size)}) for size in (3, 5)]
    assert [outputs["size"].tolist() for outputs in results] == [[3], [5]]


def test_tensors_that_a_plain_array_cannot_stand_for(version, trt, built, models, monkeypatch):
    with pytest.raises(RuntimeFault, match="values of input to decide a shape"):
        built("reshape")
    with pytest.raises(RuntimeFault, match="values of input to decide a shape"):
        TensorRTRunner(user_engine(models["reshape"], version))
    monkeypatch.setattr(trt.ICudaEngine, "get_tensor_vectorized_dim", lambda self, name: 1)
    with pytest.raises(RuntimeFault, match="default format"):
        TensorRTRunner(built("static"))


def test_a_long_build_reports_progress(models, switch, monkeypatch):
    monkeypatch.setattr(tensorrt_builder, "_PROGRESS_SECONDS", 0.01)
    switch("build_seconds", 0.2)
    lines = []
    build_engine(models["static"], Build(), lines.append)
    assert lines[0].startswith("Building") and lines[2].startswith("Still building")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("parser_error", r"cannot parse static\.onnx: In node 0 .*the cause\. Check"),
        ("build_error", r"cannot build the engine: .*the cause\. If memory"),
        ("no_gpu", r"no CUDA-capable device is detected\. Check"),
    ],
)
def test_a_failed_build_gives_its_cause(built, switch, name, message):
    switch(name, "the cause")
    with pytest.raises(RuntimeFault, match=message):
        built("static")


def test_bad_files_and_ranges(built, tmp_path):
    with pytest.raises(RuntimeFault, match="Failed to parse ONNX model from file"):
        build_engine(tmp_path / "absent.onnx", Build(), print)
    for profile, message in (
        ({}, "x is dynamic but has no range"),
        (span([2, 2], [1, 1], "x"), "refuses the range of x"),
        (span([1], [2], "x"), r"profile has \[1\]"),
    ):
        with pytest.raises(RuntimeFault, match=message):
            built("image", Build(profile))


def test_every_call_that_can_refuse_is_checked(version, built, models, switch):
    two = user_engine(models["nonzero"], version, [span([1], [1], "x"), span([2], [2], "x")])
    for call in (
        *("init_libnvinfer_plugins", "create_network", "create_builder_config"),
        *("create_optimization_profile", "add_optimization_profile", "build_serialized_network"),
        *("deserialize_cuda_engine", "create_execution_context", "set_optimization_profile_async"),
        *("set_input_shape", "set_tensor_address", "set_output_allocator", "execute_async_v3"),
    ):
        switch("refuse", call)
        with pytest.raises(RuntimeFault, match=call):
            built("nonzero", NONZERO)
            with running(two) as runner:
                runner.run({"x": np.ones(2)})


def test_missing_parts_say_what_to_install(trt, built, monkeypatch):
    engine = built("static")
    uses = (lambda: built("static"), lambda: TensorRTRunner(engine))

    def all_say(message, *more):
        for use in (*uses, *more):
            with pytest.raises(RuntimeFault, match=message):
                use()

    monkeypatch.setattr(cuda, "_NAMES", ("libcudart.so.absent",))
    all_say("libcudart cannot be loaded.*LD_LIBRARY_PATH")
    trt.__version__ = "8.2.1.9"
    all_say(r"needs 8\.5")
    del trt.__version__
    all_say("python3-libnvinfer", installed_version)
    sys.modules["tensorrt"] = None
    all_say("python3-libnvinfer", installed_version)


def test_the_double_refuses_what_tensorrt_refuses(version, trt, built):
    if version.startswith("8"):
        for name in ("half", "int8"):
            with pytest.raises(RuntimeFault, match="not configured in the builder"):
                built(name)
    if version == "10.3":
        both = replace(Build().flags(version), fp16=True)
        with pytest.raises(RuntimeFault, match="not allowed with strong typing"):
            built("static", type("Both", (Build,), {"flags": lambda *_: both})())
    runtime = trt.Runtime(tensorrt_module.load()[1])
    context = runtime.deserialize_cuda_engine(built("masked", MASKED)).create_execution_context()
    assert not context.set_input_shape("ids", (5, 8))
    host = np.zeros(1024, np.uint8)
    for name in ("ids", "mask", "y", "twice"):
        assert name in ("y", "twice") or context.set_input_shape(name, (1, 1))
        assert context.set_tensor_address(name, (host.ctypes.data | 255) + 1)
    assert not context.execute_async_v3(0)


ON_THE_DEVICE = """
import sys, numpy, pathlib
from portable.power import power_mode
from portable.runners.build import Build
from portable.runners.tensorrt import TensorRTRunner, build_engine
assert not {"onnxruntime", "tensorrt"} & set(sys.modules)
build = Build({"x": {"min": [1], "opt": [2], "max": [4]}})
runner = TensorRTRunner(build_engine(pathlib.Path(sys.argv[1]), build, print))
print(runner.description, runner.run({"x": numpy.array([0, 5, 6])})["at"].tolist())
"""


@pytest.mark.parametrize("release", VERSIONS)
def test_on_jetpack_5s_python(release, models, tmp_path):
    if "QUALIFY_TEST_PYTHON38" not in os.environ:
        pytest.skip("QUALIFY_TEST_PYTHON38 is not set; .ci/run builds that interpreter")
    shutil.copytree(RUNNERS.parent, tmp_path / "portable")
    done = subprocess.run(
        [os.environ["QUALIFY_TEST_PYTHON38"], "-c", ON_THE_DEVICE, models["nonzero"]],
        env=os.environ | tensorrt_environment(release),
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.stdout.endswith(f"TensorRT {VERSIONS[release]} [[1, 2]]\n"), done.stderr


# No wheel of 8.5 was read, so it is held to the facts of 8.6.
WHEELS = {"8.5": "8.6.1", "8.6": "8.6.1", "10.3": "10.3.0", "11": "11.0.0.114"}
# What the runner's variables hold.
HOLDERS = {
    "builder": "Builder",
    "config": "IBuilderConfig",
    "context": "IExecutionContext",
    "layer": "ILayer",
    "network": "INetworkDefinition",
    "parser": "OnnxParser",
    "profile": "IOptimizationProfile",
    "tensor": "ITensor",
    "self._context": "IExecutionContext",
    "self._engine": "ICudaEngine",
    "self._runtime": "Runtime",
}
# Names that the runner uses only on the versions that have them.
UNUSED_ON = {
    "8": {"NetworkDefinitionCreationFlag.STRONGLY_TYPED"},
    "10": set(),
    "11": {
        *("BuilderFlag.FP16", "BuilderFlag.INT8", "BuilderFlag.OBEY_PRECISION_CONSTRAINTS"),
        *("ILayer.precision", "ILayer.set_output_type"),
        "NetworkDefinitionCreationFlag.EXPLICIT_BATCH",
    },
}


def real_api():
    facts = {}
    for name, groups in json.loads((FOLDER / "tensorrt_api.json").read_text())["names"].items():
        for wheels, fact in groups.items():
            for wheel in wheels.split():
                facts.setdefault(wheel, {})[name] = fact
    return facts


def uses_in_the_runner():
    """Each TensorRT name in the source, with the call made of it, if any."""
    for path in RUNNERS.glob("tensorrt*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        calls = {node.func: node for node in nodes if isinstance(node, ast.Call)}
        for node in nodes:
            if isinstance(node, ast.Attribute):
                holder = ast.unparse(node.value)
                if holder in HOLDERS or holder.startswith("trt."):
                    yield f"{HOLDERS.get(holder, holder[4:])}.{node.attr}", calls.get(node)
                elif holder == "trt" and node in calls:
                    yield node.attr + ".__init__" * node.attr[0].isupper(), calls[node]


@pytest.mark.parametrize(("wheel", "facts"), real_api().items(), ids=real_api())
def test_the_runner_uses_only_what_the_real_bindings_have(wheel, facts):
    uses = list(uses_in_the_runner())
    assert {name.split(".")[0] for name, _ in uses} >= set(HOLDERS.values())
    assert {name for name, _ in uses} - facts.keys() == UNUSED_ON[wheel.split(".")[0]]
    for name, call in uses:
        if call and name in facts:
            assert not call.keywords, name
            assert any(
                sum("=" not in word for word in taken) <= len(call.args) <= len(taken)
                for taken in facts[name]
            ), name


def offers(trt):
    for name in set(trt.__all__) - {"__version__"}:
        value = getattr(trt, name)
        if not inspect.isclass(value):
            yield name, value
        elif issubclass(value, enum.Enum):
            yield from ((f"{name}.{member.name}", member) for member in value)
        else:
            public = (item for item in inspect.getmembers(value) if item[0][0] != "_")
            yield from ((f"{name}.{member}", found) for member, found in public)
            if name in ("Builder", "OnnxParser", "Runtime", "ILogger", "IOutputAllocator"):
                yield f"{name}.__init__", value.__init__


def test_the_double_offers_only_what_the_real_bindings_have(version, trt):
    facts = real_api()[WHEELS[version]]
    for name, value in offers(trt):
        assert name in facts
        if isinstance(facts[name], int):
            assert int(value) == facts[name], name
        elif callable(value):
            taken = [p for p in inspect.signature(value).parameters if p != "self"]
            required = [[word for word in real if "=" not in word] for real in facts[name]]
            whole = [[word.rstrip("=") for word in real] for real in facts[name]]
            assert taken in required + whole, name
        else:
            assert facts[name] == [], name
