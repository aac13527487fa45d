"""One description of the build gives trtexec's command and onnxruntime's options."""

import json
import shlex
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path

import pytest

from qualify.portable.power import power_mode
from qualify.portable.runners.build import Build
from qualify.portable.runners.runner import RuntimeFault

PROFILE = {name: {"min": [1, 1], "opt": [2, 16], "max": [8, 512]} for name in ("ids", "mask")}
HALF = Build(has_half=True, full_nodes=["/norm/Pow", "/norm/ReduceMean"])
PINS = "/norm/Pow:fp32,/norm/ReduceMean:fp32"
PINNED = f"--precisionConstraints=obey --layerPrecisions={PINS} --layerOutputTypes={PINS}"


def flags(build, version):
    words = shlex.split(build.trtexec(version), comments=True)
    assert words[:2] == ["PATH=$PATH:/usr/src/tensorrt/bin", "trtexec"]
    assert words[2:4] == ["--onnx=model/model.onnx", "--saveEngine=model.engine"]
    return words[4:]


@pytest.mark.parametrize(
    ("build", "version", "expected"),
    [
        (Build(), "8.5.2", "--noTF32"),
        (Build(tf32=True), "8.6.2", ""),
        (Build(full_nodes=["a"]), "8.5.2", "--noTF32"),
        (Build(), "", "--stronglyTyped --noTF32"),
        (HALF, "8.5.2", f"--fp16 --noTF32 {PINNED}"),
        (replace(HALF, has_int8=True), "8.6", f"--fp16 --int8 --noTF32 {PINNED}"),
        (Build(has_int8=True), "8.5.2", "--int8 --noTF32"),
        (replace(HALF, has_int8=True), "10.3", "--stronglyTyped --noTF32"),
        (HALF, "11", "--stronglyTyped --noTF32"),
        (Build(engine="fp16", full_nodes=["a"]), "8.5.2", "--fp16 --noTF32"),
        (Build(engine="fp16"), "10.16.1.11", "--fp16 --noTF32"),
    ],
)
def test_the_command_and_the_provider_get_the_same_precisions(build, version, expected):
    assert flags(build, version) == expected.split()
    options = build.provider_options(version, Path("engines"))
    assert options["trt_fp16_enable"] == ("--fp16" in expected)
    assert options["trt_int8_enable"] == ("--int8" in expected)
    assert options.get("trt_layer_norm_fp32_fallback", False) == (PINS in expected)
    assert options["trt_engine_cache_path"] == "engines"
    assert bool(build.provider_environment()) == ("--noTF32" in expected)


def test_the_command_and_the_provider_get_the_same_shapes():
    build = Build(PROFILE)
    options = build.provider_options("10.3", Path())
    for bound, sizes in {"min": "1x1", "opt": "2x16", "max": "8x512"}.items():
        assert f"--{bound}Shapes=ids:{sizes},mask:{sizes}" in flags(build, "10.3")
        assert options[f"trt_profile_{bound}_shapes"] == f"ids:{sizes},mask:{sizes}"


def test_an_fp16_engine_cannot_be_built_on_11():
    build = Build(engine="fp16")
    for ask in (build.trtexec, build.provider_caveat, lambda v: build.provider_options(v, Path())):
        with pytest.raises(RuntimeFault, match=r'TensorRT 11\.0 does not.*precision = "fp16"'):
            ask("11.0")


def test_odd_names_survive_the_shell_and_those_trtexec_cannot_read_are_counted():
    readable = ["a b", "$HOME", "onnx::Add_3", 'say "x"', "é#;", *map(str, range(500))]
    build = Build(has_half=True, full_nodes=[*readable, "a,b", "it's", "*"])
    assert flags(build, "8.5")[-1] == "--layerOutputTypes=" + ":fp32,".join(readable) + ":fp32"
    assert "# trtexec cannot pin 3 of the 508 FP32 layers" in build.trtexec("8.5")
    assert "cannot read an input name" in Build({"a,b": PROFILE["ids"]}).trtexec("10")


def test_trtexec_has_no_pins_before_8_4():
    assert flags(HALF, "8.2.1") == ["--fp16", "--noTF32", "--precisionConstraints=obey"]
    assert "cannot pin 2 of the 2" in HALF.trtexec("8.2.1")


def test_the_provider_has_a_caveat_only_where_it_cannot_follow():
    assert "colon" in Build({"input:0": PROFILE["ids"]}).provider_caveat("10.3")
    assert "may run in FP16" in HALF.provider_caveat("8.5.2")
    assert "strong typing" in HALF.provider_caveat("10.3")
    for build in (Build(), Build(engine="fp16")):
        assert build.provider_caveat("8.5.2") == build.provider_caveat("10.3") == ""


def test_a_build_survives_json():
    build = replace(HALF, profile=PROFILE)
    assert Build(**json.loads(json.dumps(asdict(build)))) == build


def test_describing_a_build_does_not_need_tensorrt():
    code = "import sys; sys.modules['tensorrt'] = None; import qualify.portable.runners.build"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[2])


@pytest.mark.parametrize(
    ("status", "expected"),
    [
        (b"pmode:0002 fmode:quiet", "MAXN_SUPER (mode 2)"),
        (b"pmode:0000", "15W (mode 0)"),
        (b"pmode:0010", "mode 10"),
        (b"\xff\x00", None),
        (None, None),
    ],
)
def test_power_mode(tmp_path, status, expected):
    for folder in ("etc", "var/lib/nvpmodel"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "etc/nvpmodel.conf").write_text(
        "# < POWER_MODEL ID=2 NAME=OLD >\n< POWER_MODEL ID=20 NAME=7W >\n"
        "< POWER_MODEL ID=0 NAME=15W >\n< POWER_MODEL ID=2 NAME=MAXN_SUPER >\n"
    )
    if status:
        (tmp_path / "var/lib/nvpmodel/status").write_bytes(status)
    assert power_mode(tmp_path) == expected
