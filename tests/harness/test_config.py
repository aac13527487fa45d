"""models.toml: what is accepted, and how mistakes are worded."""

import pytest
from project import REPOSITORY

from qualify.config.models_file import ModelsFile
from qualify.errors import ConfigError

ENTRY = '[models.a]\ncheckpoint = "c"\ntask = "text-classification"\n'


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "models.toml").write_bytes(text.encode(encoding))
    return ModelsFile(tmp_path / "models.toml")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ENTRY + "opset = = 3", "Mend line 4"),
        (ENTRY + "opsett = 3", "models.a: unknown key 'opsett'. Did you mean 'opset'?"),
        (ENTRY.replace("cation", "cashun"), "Did you mean 'text-classification'?"),
        (ENTRY + "axes.batch = [8, 1]", "reversed. Write [1, 8]"),
        (ENTRY + "axes.batch = [1, 1000000000]", "at most 1,024"),
        (ENTRY + "axes.batch = [1.0, 2]", "whole number"),
        (ENTRY + "axes.batch = 8", "[min, max]"),
        (ENTRY + "axes.sequense = [1, 2]", "Did you mean 'sequence'?"),
        (ENTRY + "tolerance.atol = nan", "finite"),
        (ENTRY + "tolerance.atoll = 1", "Did you mean 'atol'?"),
        (ENTRY + "options.layer = 1", "Choose from: activation, temperature"),
        (ENTRY.replace("text-classification", "laya") + "options.layer = 1", "takes none"),
        (ENTRY + 'target = "jetpack6.2"', "Did you mean 'jetpack-6.2'?"),
        (
            ENTRY
            + 'engine = "fp16"\ntarget = "jetpack-7.2"\n[targets."jetpack-7.2"]\ntensorrt = "11.4"',
            "models.a.engine: TensorRT 11.4 has no --fp16 flag",
        ),
        (ENTRY + 'keep_fp32 = ["head"]', "nothing is converted"),
        (ENTRY + 'extends = "b"\n[models.b]\nextends = "a"', "a -> b -> a is a cycle"),
        (ENTRY + "[targets.mine]\nmax_ir = 9", "targets.mine: add 'tensorrt'"),
        (ENTRY.replace(".a]", '."../a"]'), "cannot name a model"),
        (ENTRY + ENTRY.replace(".a]", ".A]"), "only in case"),
        ('select = ["b"]\n' + ENTRY, "select: no model 'b'"),
        ('[models.a]\ntask = "ctc"', "models.a.checkpoint: missing"),
        ("", "no models"),
    ],
)
def test_mistake_names_the_file_the_key_and_the_fix(tmp_path, text, message):
    with pytest.raises(ConfigError) as caught:
        read(tmp_path, text)
    assert "models.toml" in str(caught.value) and message in str(caught.value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_file_as_windows_saves_it(tmp_path, encoding):
    clean = read(tmp_path, ENTRY).entry("a")
    assert read(tmp_path, ENTRY.replace("\n", "\r\n"), encoding).entry("a") == clean


def test_defaults_extends_and_overrides(tmp_path):
    file = read(
        tmp_path,
        '[defaults]\naxes = { batch = [1, 2], time = [1, 9] }\ntarget = "mine"\n'
        '[targets.mine]\nextends = "jetpack-6.2"\nmax_opset = 15\n'
        f'{ENTRY}revision = "v1"\nuntrained = ["x"]\n'
        '[models.b]\nextends = "a"\naxes = { sequence = [2, 9] }',
    )
    entry = file.entry("b")
    assert (entry.axes, entry.lineage) == ({"batch": [1, 2], "sequence": [2, 9]}, ("b", "a"))
    assert (entry.profile.tensorrt, entry.profile.default_opset) == ("10.3", 15)
    replaced = file.entry("b", {"checkpoint": "mine"})
    assert (replaced.revision, replaced.untrained) == (None, [])


def test_selection_in_the_shipped_file():
    file = ModelsFile(REPOSITORY / "models.toml")
    assert file.select([]) == ["modernbert"]
    assert file.select(["laya, modern*"]) == ["modernbert", "modernbert-fp16", "laya"]
    assert file.select(["all"]) == file.names


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--model=tinny"], "Did you mean 'tiny'?"),
        (["--onnx", "absent.onnx"], "is not a file"),
        (["--target=jetpack-9"], "no target"),
        (["--case=absent.json"], "is not a saved case"),
        (["--models-file", "absent.toml"], "qualify init"),
    ],
)
def test_mistake_in_an_option_exits_4(project, args, message):
    result = project.models({"tiny": {"checkpoint": "c", "task": "ctc"}}).pytest("-n2", *args)
    assert result.returncode == 4 and message in result.stdout
    assert not project.reports.exists()


def test_file_on_the_command_line_is_for_the_selected_precision(tmp_path):
    listed = ENTRY + 'precision = ["fp32", "fp16"]\n'
    entry = read(tmp_path, listed).entry("a-fp16", {"onnx": "mine.onnx"})
    assert (entry.precision, entry.converts) == ("fp16", False)
    with pytest.raises(ConfigError, match="has one precision"):
        read(tmp_path, listed + 'onnx = "mine.onnx"')
