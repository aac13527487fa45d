"""The one definition of the keys of models.toml.

These models validate the file. `make schema` also turns them into docs/models.schema.json, so an
editor shows their docstrings and descriptions to users. `FileKeys` is the top level.
"""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, PlainValidator, TypeAdapter

from qualify import tasks
from qualify.config.validation import Keys
from qualify.portable.modules import MODULES

TASKS = {name: getattr(tasks, class_name) for name, class_name in tasks._CLASS_NAMES.items()}
# The greatest size that an entry may give an axis. That of `time` is an hour at 16 kHz.
AXIS_LIMITS = {"batch": 1024, "sequence": 131_072, "markers": 4096, "time": 57_600_000}
OTHER_AXIS_LIMIT = 1_000_000
MOST_SAMPLES = 100_000
DEFAULT_TARGET = "jetpack-6.2"  # The target of the entries that qualify writes.
IMPORTED = r"[A-Za-z_][\w.]*:[A-Za-z_]\w*"  # The pattern of "module:name".
MODEL_NAME = r"[A-Za-z0-9](?:[A-Za-z0-9._-]{0,98}[A-Za-z0-9_])?"

Text = Annotated[str, Field(min_length=1)]
Share = Annotated[float, Field(ge=0, le=1)]
Error = Annotated[float, Field(ge=0)]
Range = Annotated[list[Annotated[int, Field(ge=1)]], Field(min_length=2, max_length=2)]


def _key(description: str, default: Any = None, **rules: Any) -> Any:
    """Return an optional key's field. `rules` are pydantic's constraints, such as `ge`."""
    return Field(default, description=description, **rules)


class Limits(Keys):
    """How far an output may be from PyTorch's."""

    atol: float | None = _key("Absolute part of the allowed error.", ge=0)
    rtol: float | None = _key("Part of the allowed error that scales with the output.", ge=0)
    cosine: Share | None = _key("Least cosine between two vectors that agree.")


class Tolerance(Limits):
    """Limits for all outputs. A table under an output's name sets that output's own."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, Limits] = Field(init=False)
    agreement: Share | None = _key("Least share of decisions that agree.")
    min_samples: int | None = _key("Least number of samples for INT8.", ge=1)
    min_inputs: int | None = _key("Least number of distinct inputs.", ge=1, le=MOST_SAMPLES)


class Steps(Keys):
    """The sizes of one axis, written as a table."""

    min: int = Field(ge=1, description="The least size.")
    max: int = Field(ge=1, description="The greatest size.")
    step: int = _key("The distance between sizes.", 1, ge=1)
    opt: int | None = _key("The size that TensorRT tunes for. Absent: a typical sample's.", ge=1)
    pads: bool = _key("False if no row of a batch is ever padded along this axis.", True)


def _pair_or_steps(value: Any) -> Any:
    """Validate an axis's sizes, which are a pair or a table.

    A union would report the mistakes of both forms, and not only of the one that was meant.
    """
    if isinstance(value, dict):
        return Steps.model_validate(value).written()
    return TypeAdapter(Range).validate_python(value, strict=True)


Sizes = Annotated[Any, PlainValidator(_pair_or_steps, Range | Steps)]


Precision = Literal["fp32", "fp16", "int8"]
_Several = Annotated[list[Precision], Field(min_length=1)]


def _one_or_several(value: Any) -> Any:
    """Validate `precision`, which is one name or a list. A list loses its repeats."""
    if isinstance(value, list):
        precisions = TypeAdapter(_Several).validate_python(value, strict=True)
        return list(dict.fromkeys(precisions))
    return TypeAdapter(Precision | None).validate_python(value, strict=True)


Precisions = Annotated[Any, PlainValidator(_one_or_several, Precision | _Several)]


def _text_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError(f'unknown encoding {name!r}. Write one such as "cp1252".') from None
    return name


def _class_label(value: Any) -> Any:
    if type(value) not in (str, int):  # `isinstance` would let true and false through.
        raise ValueError("each label must be text in quotes or a whole number.")
    return value


class SampleKeys(Keys):
    """Where real inputs are, and how to read them."""

    path: Text = Field(description="The file or folder.")
    text: Text | None = _key("The column that holds the input.")
    pair: Text | None = _key("The column that holds the second text.")
    label: Text | None = _key("The column that holds the label.")
    limit: int = _key("How many to use.", 256, ge=1, le=MOST_SAMPLES)
    format: Literal["lines", "table", "jsonl", "json", "parquet", "conll"] | None = _key(
        "How to read the file. Absent: by its suffix."
    )
    encoding: Annotated[Text, AfterValidator(_text_encoding)] | None = _key(
        'The encoding of the file, such as "cp1250".'
    )
    separator: Annotated[str, Field(pattern=r'^[^"\r\n]$')] | None = _key(
        "The one character between the fields of a table."
    )
    quotes: bool | None = _key("Whether quotes enclose fields, or are ordinary characters.")
    columns: list[str] | None = _key("Names for the columns of a file that has no header.")
    files: Text | None = _key('A pattern for the files of a folder, such as "images/*".')
    annotations: Text | None = _key(
        "COCO's JSON file for the pictures, or a folder of Pascal VOC's or YOLO's files."
    )
    annotation_format: Literal["coco", "voc", "yolo"] | None = _key(
        "Which labels to read from a folder that holds several kinds."
    )
    split: Text | None = _key("Which split of a YOLO data.yaml to read. Absent: val.")
    masks: Text | None = _key("A folder with each picture's mask, under the picture's name.")
    classes: list[Annotated[Any, PlainValidator(_class_label, str | int)]] | None = _key(
        "The file's label for each of the model's classes, in the model's order."
    )


class BudgetLimits(Keys):
    """The most time and memory that the engine may take on a device."""

    latency_ms: float | None = _key("Most p95 latency.", gt=0)
    memory_mb: float | None = _key("Most peak memory.", gt=0)


class Budget(BudgetLimits):
    """Limits for all Jetson modules. A table under a module's name sets that module's own."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, BudgetLimits] = Field(init=False)

    def on_every_module(self) -> dict[str, float]:
        return {key: value for key, value in self.written().items() if not isinstance(value, dict)}

    def by_module(self) -> dict[str, dict[str, float]]:
        return {key: value for key, value in self.written().items() if isinstance(value, dict)}


def _path_as_table(value: Any) -> Any:
    """Read `samples = "a.csv"` as `samples = { path = "a.csv" }`."""
    return {"path": value} if isinstance(value, str) else value


_path_or_table = BeforeValidator(_path_as_table, str | SampleKeys)


class EntryKeys(Keys):
    """One model to qualify."""

    checkpoint: Text = _key("A hub id, or a path relative to this file.", "")
    revision: Text | None = _key("The hub branch, tag or commit.")
    tokenizer: Text | None = _key(
        "A hub id or a folder, for a checkpoint that was saved without one."
    )
    trust_remote_code: bool = _key("Run code that ships with the checkpoint.", False)
    task: Text = _key('A built-in task, or "module:Class".', "", examples=list(TASKS))
    options: dict[str, Any] = _key("The task's options.", {})
    onnx: Text | None = _key("Qualify this existing file, or optimum's folder.")
    names: dict[str, str] = _key("The task's tensor names, mapped to the file's.", {})
    exporter: Literal["torchscript", "dynamo"] | None = _key("Which PyTorch exporter to use.")
    opset: int | None = _key("The ONNX opset.", ge=7, le=99)
    precision: Precisions = _key("The file's precision. With a list, each is a model of its own.")
    engine: Literal["typed", "fp16"] = _key("Keep the file's types, or build with --fp16.", "typed")
    runtime: Literal["tensorrt", "onnxruntime"] | None = _key("What the replay runs TensorRT with.")
    axes: dict[str, Sizes] = _key(
        "The sizes to serve, as [min, max] or { min, max, step, opt, pads }.", {}
    )
    tolerance: Tolerance = _key("Limits. A table under an output's name sets its own.", Tolerance())
    samples: Annotated[SampleKeys, _path_or_table] | None = _key("Real inputs: a path or a table.")
    calibration: Annotated[SampleKeys, _path_or_table] | None = _key("Inputs for a conversion.")
    keep_fp32: list[Text] = _key(
        "Modules, nodes or operators that a conversion must keep in FP32.", []
    )
    min_accuracy: Share | None = _key(
        "Least accuracy of the file on the labelled samples, up to 1."
    )
    min_f1: Share | None = _key("Least F1: macro over classes, over entities, or SQuAD's.")
    max_wer: Error | None = _key("Most word error rate, where 0.1 is 10%.")
    max_cer: Error | None = _key("Most character error rate.")
    min_map: Share | None = _key("Least mean average precision, as COCO's from 0.5 to 0.95.")
    min_miou: Share | None = _key("Least mean intersection over union.")
    max_mae: Error | None = _key("Most mean absolute error.")
    max_rmse: Error | None = _key("Most root of the mean squared error.")
    metric: str | None = _key('Your own metric, as "module:function".', pattern=f"^{IMPORTED}$")
    min_metric: float | None = _key("Its least value.")
    max_metric: float | None = _key("Or its greatest.")
    baseline: Text | None = _key("An earlier bundle, whose metrics the file must keep.")
    max_accuracy_drop: Share | None = _key("How far it may fall below that. Absent: by chance.")
    untrained: list[str] = _key("Patterns of weights that the checkpoint may lack.", [])
    unused: list[str] = _key("Patterns of trained weights that the model may leave out.", [])
    waived_branches: list[str] = _key('Branches on values, as "file.py:12", that never turn.', [])
    waived_paths: list[str] = _key('Paths that need not run, as "batch 40, time 1001".', [])
    target: Text | None = _key("A JetPack profile.")
    modules: list[Annotated[Text, Field(examples=list(MODULES))]] = _key(
        'The Jetson modules that it ships to, such as ["orin-nano-8gb"].', []
    )
    memory_gb: float | None = _key("The memory that it may have, if not all of a module's.", gt=0)
    budget: Budget = _key(
        "Limits on the device. A table under a module's name sets that one's own.", Budget()
    )
    extends: Text | None = _key("Start from this entry, and run its regression cases too.")


# The keys that set a bound on a metric.
GATES = [
    key
    for key in EntryKeys.model_fields
    if key.startswith(("min_", "max_")) and key != "max_accuracy_drop"
]


class TargetKeys(Keys):
    """A JetPack profile. One with a built-in name changes only the keys that it gives."""

    extends: Text | None = _key("Start from this profile.")
    tensorrt: str = _key('The TensorRT version, such as "10.3".', "", pattern=r"^\d+\.\d+(\.\d+)*$")
    onnxruntime: Text = _key("The onnxruntime version, for messages.", "on this target")
    max_ir: int = _key("The highest IR version that onnxruntime loads.", ge=3)
    max_opset: int = _key("The highest opset that onnxruntime loads.", ge=7)
    provider: Literal["tensorrt", "cuda", "cpu"] = _key("The replay's default.", "tensorrt")
    l4t: list[str] = _key("Prefixes of the L4T versions that count as this JetPack.", [])
    plugins: list[str] = _key("Operators that your own TensorRT plugins provide.", [])
    formats: list[Literal["int8", "fp8", "int4", "fp4"]] = _key(
        "The quantised formats that its GPU and TensorRT run.", ["int8"]
    )
    replay: bool = _key("Whether its Python can run the replay.", True)
    source: Text = _key("Where these facts come from.", "models.toml")
    unconfirmed: list[str] = _key("Facts that no source confirms. Each becomes a caveat.", [])


class FileKeys(Keys):
    """The models that qualify gates."""

    model_config = ConfigDict(title="models.toml")
    select: list[str] = _key("What runs without --model. Absent: every entry.", ["all"])
    defaults: EntryKeys = _key("Keys for every entry.", EntryKeys())
    models: dict[str, EntryKeys] = _key("The entries, by name.", {})
    targets: dict[str, TargetKeys] = _key("Your own JetPack profiles, by name.", {})
