"""Models that are called in a loop: each healthy one qualifies, and each fault is placed."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
import transformers as tf
from architectures import Architecture, save_checkpoint
from doubles import tensorrt_environment
from in_process import judge
from onnxruntime.transformers.float16 import convert_float_to_float16
from sheet_loop import tokens_by_the_sheet

from qualify.cli.inference import guess
from qualify.cli.main import main
from qualify.evidence import EngineBuild, Texts
from qualify.graph import editing
from qualify.portable.runners.onnxruntime import OnnxRuntimeRunner, session_options

AXES = {"batch": [1, 2], "sequence": [2, 12], "steps": [1, 14]}
TASKS = {
    "gpt2": {"task": "text-generation", "axes": AXES},
    "mistral": {"task": "text-generation", "axes": AXES},
    "t5": {"task": "text2text-generation", "axes": AXES},
    "whisper": {"task": "speech-to-text", "axes": {"steps": [1, 14]}},
}
TARGET = {"target": "jetpack-6.2", "runtime": "tensorrt"}


def stream(task, **keys):
    return {"checkpoint": __file__, "task": f"streams:{task}", "untrained": ["*"]} | keys


@pytest.fixture(scope="module")
def own(tmp_path_factory, checkpoints):
    """Judges qualify's own export of a model once. Gives its keys, and what was found."""
    found = {}

    def judged(name):
        if name not in found:
            keys = (
                TASKS[name] | {"checkpoint": checkpoints[name]} if name in TASKS else stream(name)
            )
            root = tmp_path_factory.mktemp(name)
            found[name] = keys, judge(root, **keys, **TARGET)
        return found[name]

    return judged


def replay(bundle):
    command = [sys.executable, bundle / "replay.pyz", "--provider", "cpu"]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize(
    "name",
    [
        *("gpt2", "Detector"),
        *(
            pytest.param(n, marks=pytest.mark.slow)
            for n in ("t5", "mistral", "whisper", "Recurrent", "Growing")
        ),
    ],
)
def test_own_export_qualifies_builds_and_replays(own, name):
    found = own(name)[1]
    assert found.verdict == "qualified", found.told
    files = sorted(path.stem for path in found.bundle.glob("model/*.onnx"))
    several = ["decoder_model", "decoder_with_past_model", "encoder_model"]
    assert files == (several if name in ("t5", "whisper") else ["model"])
    if texts := found.evidence.last(Texts):
        assert texts.same == texts.total > 1
    assert bool(texts) == (name in TASKS)
    assert "Error against step" in (found.bundle / "report.html").read_text()
    interface = json.loads((found.bundle / "interface.json").read_text())
    declared = {out["name"]: out for part in interface["parts"].values() for out in part["outputs"]}
    for output, known in interface["known_answer"]["outputs"].items() if not texts else ():
        assert len(known["shape"]) == len(declared[output]["shape"])
    if texts:
        assert interface["preprocessing_checked"], interface["preprocessing_note"]
        assert tokens_by_the_sheet(found.bundle) == interface["known_answer"]["tokens"]
    done = replay(found.bundle)
    assert done.returncode == 0 and "first step in" in done.stdout, done.stdout


def test_state_that_is_changed_in_place_is_no_alarm(tmp_path):
    found = judge(tmp_path, **stream("InPlace"))
    assert found.verdict == "qualified", found.told


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kept", "told"),
    [
        (6, ""),
        (5, "after step 6: state_out has shape [2, 5, 16]; PyTorch's has [2, 6, 16]"),
        (10_000, "at step 8 in model.onnx: The engine does not take state at"),
    ],
)
def test_state_must_have_pytorchs_shape_and_stay_in_the_profile(tmp_path, kept, told):
    found = judge(tmp_path, True, **stream("Windowed", options={"kept": kept}))
    assert found.verdict == ("rejected" if told else "qualified") and told in found.told


@pytest.mark.slow
@pytest.mark.parametrize(("longest", "verdict"), [(20, "incomplete"), (13, "qualified")])
def test_greatest_shapes_of_a_profile_must_exist(tmp_path, longest, verdict):
    from tiny import VOCABULARY, tokenizer

    sizes = {"hidden_size": 32, "num_heads": 2, "num_layers": 2, "max_position_embeddings": 32}
    config = tf.GPTNeoConfig(
        vocab_size=VOCABULARY, attention_types=[[["global"], 2]], eos_token_id=3, **sizes
    )
    torch.manual_seed(0)
    for part in (tf.GPTNeoForCausalLM(config), tokenizer(types=False)):
        part.save_pretrained(tmp_path / "c")
    axes = {"batch": [1, 2], "sequence": [2, longest], "steps": [1, 6]}
    found = judge(tmp_path, True, checkpoint="c", task="text-generation", axes=axes, **TARGET)
    assert found.verdict == verdict, found.told
    if verdict == "incomplete":
        assert "attention_mask [2, 45]" in found.told and "Lower the end of" in found.told
        assert found.evidence.last(EngineBuild).profile_warnings


@pytest.mark.slow
def test_both_sides_choose_tokens_by_the_same_settings(own, tmp_path, checkpoints):
    folder = shutil.copytree(checkpoints["gpt2"], tmp_path / "c")
    model, (keys, healthy) = tf.AutoModelForCausalLM.from_pretrained(folder), own("gpt2")
    cases = [np.load(file) for file in healthy.bundle.glob("cases/samples-*.npz")]
    texts = [text.tolist() for case in cases for text in case["input/next_ids"]]
    model.generation_config.bad_words_ids = [texts[0][:1], *(text[1:3] for text in texts)]
    model.generation_config.min_new_tokens, model.generation_config.num_beams = 5, 2
    model.generation_config.sequence_bias = [[texts[1][:1], -50.0]]
    model.generation_config.save_pretrained(folder)
    found = judge(tmp_path, **keys | {"checkpoint": folder})
    tally = found.evidence.last(Texts)
    assert found.verdict == "qualified" and tally.same == tally.total == 9, found.told
    assert "sets num_beams. Both sides" in found.caveats
    cases = [np.load(file) for file in found.bundle.glob("cases/samples-*.npz")]
    assert not any(text.tolist() in texts for case in cases for text in case["input/next_ids"])


@pytest.mark.slow
def test_decoder_without_position_ids_is_named_and_serves_unpadded_rows(own, tmp_path):
    def count_from_the_caches_end(model):
        given = named(model, "position_ids")
        ones = editing.derive(named(model, "attention_mask"), "ones", "Max", number(model, 1))
        places = editing.derive(ones, "places", "CumSum", number(model, 1), exclusive=1)
        past = editing.derive(named(model, PAST), "past", "Shape", start=2, end=3)
        ends = past, number(model, [1 << 30]), number(model, [1])
        given.replace_all_uses_with(editing.derive(places, "positions", "Slice", *ends))
        model.graph.inputs.remove(given)

    keys, healthy = own("gpt2")
    keys = keys | {
        "onnx": changed(healthy.bundle, tmp_path / "f", "model", count_from_the_caches_end)
    }
    found = judge(tmp_path, True, **keys)
    assert found.verdict == "rejected" and "the file takes no position_ids" in found.told
    assert "sequence = { min = 2, max = 12, pads = false }" in found.told
    keys["axes"] = AXES | {"sequence": {"min": 2, "max": 12, "pads": False}}
    found = judge(tmp_path, **keys)
    assert found.verdict == "qualified" and "No row was padded along sequence" in found.caveats


@pytest.mark.slow
def test_merged_decoder_may_declare_its_cache_as_long_as_the_encoders_output(own, tmp_path):
    keys, healthy = own("whisper")
    folder = shutil.copytree(healthy.bundle / "model", tmp_path / "files")
    first, later = (onnx.load(folder / f"{name}.onnx") for name in ("decoder_model", WITH_PAST))
    inputs = {value.name: value for model in (later, first) for value in model.graph.input}
    branches, outputs = {}, list(first.graph.output)
    for side, model in (("else_branch", first), ("then_branch", later)):
        graph, made = model.graph, {value.name for value in model.graph.output}
        for name in (value.name for value in outputs if value.name not in made):
            cache = name.replace("present", "past_key_values")
            graph.node.append(onnx.helper.make_node("Identity", [cache], [name]))
        branch = onnx.helper.make_graph(graph.node, side, [], outputs, graph.initializer)
        branches[side] = onnx.compose.add_prefix_graph(branch, side, rename_edges=False)
        own_names = {name for node in graph.node for name in node.output}
        own_names |= {tensor.name for tensor in graph.initializer}
        for node in branches[side].node:
            for names in (node.input, node.output):
                names[:] = [side + name if name in own_names else name for name in names]
    flag = onnx.helper.make_tensor_value_info("use_cache_branch", onnx.TensorProto.BOOL, [1])
    choice = onnx.helper.make_node("If", [flag.name], [out.name for out in outputs], **branches)
    graph = onnx.helper.make_graph([choice], "merged", [*inputs.values(), flag], outputs)
    merged = onnx.helper.make_model(graph, opset_imports=first.opset_import, ir_version=8)
    onnx.save(merged, folder / "decoder_model_merged.onnx")
    found = judge(tmp_path, **keys, onnx=folder / "decoder_model_merged.onnx")
    assert found.verdict == "qualified", found.told


@pytest.mark.slow
def test_each_part_gets_a_signed_engine(own, tmp_path):
    bundle = shutil.copytree(own("t5")[1].bundle, tmp_path / "m")
    command, double = [sys.executable, bundle / "replay.pyz"], tensorrt_environment("10.3")
    done = subprocess.run(command, env=os.environ | double, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    engines = sorted(bundle.glob("device/*.engine"))
    assert [path.stem for path in engines] == sorted(p.stem for p in bundle.glob("model/*.onnx"))
    assert main(["package", str(bundle), "--for=triton", f"--out={tmp_path}/served"]) == 0
    assert len(list(tmp_path.glob("served/*/1/model.plan"))) == len(engines)
    engines[0].write_bytes(b"another")
    assert main(["verify", str(bundle)]) == 1


def changed(bundle, folder, part, change):
    shutil.copytree(bundle / "model", folder)
    model = editing.load(folder / f"{part}.onnx")
    change(model)
    model.graph.sort()
    editing.save(model, folder / f"{part}.onnx", external=False)
    return folder if part != "model" else folder / "model.onnx"


def named(model, name):
    return next(
        value for value in (*model.graph.inputs, *model.graph.outputs) if value.name == name
    )


def number(model, value):
    return editing.add_constant(model.graph.inputs[0], "number", np.array(value))


def scaled(output, by):
    """Only where it leaves the graph."""

    def change(model):
        value = named(model, output)
        readers = list(value.uses())
        editing.append_node(value, "was", "Mul", number(model, np.float32(by)))
        for node, at in readers:
            node.replace_input_with(at, value)

    return change


def wrong_with_a_cache(cache, test, length):
    """The logits are 10% too large where the cache's length passes the test."""

    def change(model):
        size = editing.derive(named(model, cache), "size", "Shape", start=2, end=3)
        holds = editing.derive(size, "holds", test, number(model, length))
        factors = (number(model, np.float32(by)) for by in (1.1, 1))
        editing.append_node(
            named(model, "logits"), "was", "Mul", editing.derive(holds, "by", "Where", *factors)
        )

    return change


def restarts_positions(model):
    """It counts from 0 at every call, as a wrapper that forgets the cache's length does."""
    given = named(model, "position_ids")
    readers, first = (
        list(given.uses()),
        editing.derive(given, "least", "ReduceMin", number(model, [1])),
    )
    own = editing.derive(given, "own", "Sub", first)
    for node, at in readers:
        node.replace_input_with(at, own)


def without(output):
    return lambda model: model.graph.outputs.remove(named(model, output))


PAST, WITH_PAST = "past_key_values.0.key", "decoder_with_past_model"
FAULTS = {
    "empty cache": ("gpt2", "model", wrong_with_a_cache(PAST, "Equal", 0), ["first at the prompt"]),
    "positions": ("gpt2", "model", restarts_positions, ["first at step 1", "cache is at fault"]),
    "stale values": ("gpt2", "model", scaled("present.1.value", 0.9), ["first at step 1"]),
    "no tensor": ("gpt2", "model", without("present.1.key"), ["no output 'present.1.key'"]),
    "late": (
        "t5",
        WITH_PAST,
        wrong_with_a_cache("past_key_values.0.decoder.key", "Greater", 8),
        [f"first at step 9 in {WITH_PAST}.onnx", "fails from steps 9; 8 passes"],
    ),
    "encoder": (
        "t5",
        "encoder_model",
        scaled("last_hidden_state", 1.01),
        ["in encoder_model.onnx"],
    ),
    "drift": ("Detector", "model", scaled("state_out", 1 + 2e-6), ["fails from steps"]),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.slow
def test_fault_is_rejected_at_its_step_and_part(own, tmp_path, fault):
    name, part, change, phrases = FAULTS[fault]
    keys, healthy = own(name)
    supplied = changed(healthy.bundle, tmp_path / "files", part, change)
    found = judge(tmp_path, explain=True, **keys, onnx=supplied)
    assert found.verdict == "rejected" and "could not be diagnosed" not in found.told, found.told
    assert all(phrase in found.told for phrase in phrases), found.told


@pytest.mark.slow
def test_decoder_with_recurrent_state_is_handed_over_and_its_state_is_judged(tmp_path):
    checkpoint = save_checkpoint(Architecture("qwen3_5_text", "text-generation"), tmp_path / "c")
    keys = TASKS["gpt2"] | {"checkpoint": checkpoint}
    healthy = judge(tmp_path / "healthy", **keys, **TARGET)
    assert healthy.verdict == "qualified", healthy.told
    interface = json.loads((healthy.bundle / "interface.json").read_text())
    assert tokens_by_the_sheet(healthy.bundle) == interface["known_answer"]["tokens"]
    assert replay(healthy.bundle).returncode == 0
    half = judge(tmp_path / "half", **keys, precision="fp16")
    assert half.verdict == "qualified", half.told
    for state in ("conv_0", "recurrent_0"):
        fading = scaled(f"present.0.{state}", 0.9)
        supplied = changed(healthy.bundle, tmp_path / state, "model", fading)
        found = judge(tmp_path / f"run_{state}", explain=True, **keys, onnx=supplied)
        assert found.verdict == "rejected" and "first at step" in found.told, found.told


def test_supplied_folder_qualifies_and_a_missing_part_is_named(own, tmp_path):
    keys, healthy = own("t5")
    folder = shutil.copytree(healthy.bundle / "model", tmp_path / "files")
    model = onnx.load(folder / f"{WITH_PAST}.onnx")
    for dim in (dim for value in model.graph.input for dim in value.type.tensor_type.shape.dim):
        if dim.dim_param.endswith("source"):  # As optimum-onnx writes it: these two are equal.
            dim.dim_param = "encoder_sequence_length"
    onnx.save(model, folder / f"{WITH_PAST}.onnx")
    assert judge(tmp_path, **keys, onnx=folder).verdict == "qualified"
    (folder / f"{WITH_PAST}.onnx").unlink()
    found = judge(tmp_path, **keys, onnx=folder)
    assert found.verdict == "rejected" and f"lacks {WITH_PAST}.onnx" in found.told


@pytest.mark.slow
def test_state_that_stalls_in_fp16_is_rejected_and_our_conversion_spares_it(own, tmp_path):
    keys, healthy = own("Detector")
    model = onnx.load(healthy.bundle / "model/model.onnx")
    onnx.save(convert_float_to_float16(model, keep_io_types=False), tmp_path / "half.onnx")
    found = judge(tmp_path, explain=True, **keys, onnx="half.onnx")
    assert found.verdict == "rejected" and "state stalls" in found.told, found.told
    found = judge(tmp_path, **keys, precision="fp16")
    shares = json.loads((found.bundle / "signoff.json").read_text())["multiply_adds"]["shares"]
    assert (found.verdict, shares) == ("qualified", {"fp16": 1.0}), found.told


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "precision"), [("Detector", "int8"), ("gpt2", "fp16"), ("whisper", "fp16")]
)
def test_loop_is_converted(own, tmp_path, name, precision):
    found = judge(tmp_path, **own(name)[0], **TARGET, precision=precision)
    assert found.verdict == "qualified", found.told
    assert replay(found.bundle).returncode == 0
    for part in json.loads((found.bundle / "interface.json").read_text())["parts"].values():
        cache = [own for own in (*part["inputs"], *part["outputs"]) if own["name"].endswith(".key")]
        assert {own["dtype"] for own in cache} <= {"float16"}


@pytest.mark.parametrize(
    ("keys", "phrase"),
    [
        (stream("Remembering"), 'carried = {"state"'),
        (stream("Forgetful"), "start() must give a first value for each of ['state']"),
    ],
)
def test_state_must_be_declared(tmp_path, keys, phrase):
    found = judge(tmp_path, **keys)
    assert found.verdict == "incomplete" and phrase in found.told, found.told


@pytest.mark.slow
def test_predict_gives_the_text_of_generate(project, checkpoints):
    folder = checkpoints["gpt2"]
    tokenizer, prompts = tf.AutoTokenizer.from_pretrained(folder), ["ok", "the word is ok"]
    model, texts = tf.AutoModelForCausalLM.from_pretrained(folder), []
    for prompt in prompts:
        ids = torch.tensor([tokenizer(prompt).input_ids])
        tokens = model.generate(ids, max_new_tokens=14, do_sample=False)[0, ids.shape[1] :]
        texts.append(tokenizer.decode(tokens, skip_special_tokens=True))
    project.write(
        "test_own.py", f"def test_text(export): assert export.predict({prompts}) == {texts}"
    )
    project.models({"m": TASKS["gpt2"] | {"checkpoint": folder}})
    assert "1 passed" in project.pytest("test_own.py").stdout


@pytest.mark.parametrize("name", TASKS)
def test_init_knows_the_task(checkpoints, name):
    found = guess(checkpoints[name], name, None)
    assert found.task == TASKS[name]["task"] and "steps" in found.axes


def test_onnxruntime_can_hold_state_between_calls(tmp_path):
    text = "g (float[n] x) => (float[n] y, float[n] z) { y = Add(x, x) z = Neg(x) }"
    ir.save(
        ir.from_onnx_text(f'<ir_version: 8, opset_import: ["": 16]> {text}'), tmp_path / "m.onnx"
    )
    runner, state = OnnxRuntimeRunner(tmp_path / "m.onnx", session_options()), np.ones(2)
    runner.device = "cpu"
    for _ in range(3):
        state, shown = runner.run({"x": state}, ["y"]).values()
    assert not isinstance(state, np.ndarray)
    assert (np.asarray(state).tolist(), shown.tolist()) == ([8, 8], [-4, -4])
