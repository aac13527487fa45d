"""The one definition of models.toml. It validates the file, and editors read it as JSON Schema."""

from typing import Any

Schema = dict[str, Any]

AXIS_LIMITS = {"batch": 1024, "sequence": 131_072, "markers": 4096, "time": 57_600_000}
OTHER_AXIS_LIMIT = 1_000_000
MOST_SAMPLES = 100_000
MODEL_NAME = r"[A-Za-z0-9](?:[A-Za-z0-9._-]{0,98}[A-Za-z0-9_])?"


def _key(kind: str | list[str], description: str, **rules: Any) -> Schema:
    return {"type": kind, "description": description, **rules}


def _text(description: str, **rules: Any) -> Schema:
    return _key("string", description, minLength=1, **rules)


def _table(description: str, keys: Schema, rest: Schema | bool = False) -> Schema:
    return _key("object", description, properties=keys, additionalProperties=rest)


def _texts(description: str) -> Schema:
    return _key("array", description, items={"type": "string"})


def _range(axis: str, limit: int) -> Schema:
    size = {"type": "integer", "minimum": 1, "maximum": limit}
    return _key("array", f"The range of {axis}, as [min, max].", items=size, minItems=2, maxItems=2)


# Task -> its class, its axes and its options.
TASKS: dict[str, tuple[str, tuple[str, ...], Schema]] = {
    "text-classification": ("classification:TextClassification", ("sequence",), {}),
    "token-classification": ("classification:TokenClassification", ("sequence",), {}),
    "hidden-state": (
        "hidden_state:HiddenState",
        ("sequence",),
        {"layer": _key("integer", "Index into the hidden states: 0 is the embeddings.")},
    ),
    "sentence-embedding": ("sentence_embedding:SentenceEmbedding", ("sequence",), {}),
    "splade": (
        "splade:Splade",
        ("sequence",),
        {"output": _text("A weight for every term, or a list of terms.", enum=["dense", "sparse"])},
    ),
    "laya": ("laya:Laya", ("sequence", "markers"), {}),
    "ctc": ("ctc:Ctc", ("time",), {}),
    "image-classification": ("image:ImageClassification", (), {}),
}

_LIMITS = {
    "atol": _key("number", "Absolute part of the allowed error.", minimum=0),
    "rtol": _key("number", "Part of the allowed error that scales with the output.", minimum=0),
    "cosine": _key("number", "Least cosine between two vectors that agree.", minimum=0, maximum=1),
}

ENTRY = _table(
    "One model to qualify.",
    {
        "checkpoint": _text("A hub id, or a path relative to this file."),
        "revision": _text("The hub branch, tag or commit."),
        "trust_remote_code": _key("boolean", "Run code that ships with the checkpoint."),
        "task": _text('A built-in task, or "module:Class".', examples=list(TASKS)),
        "options": _key("object", "The task's options."),
        "onnx": _text("Qualify this existing file and export nothing."),
        "names": _table("The task's tensor names, mapped to the file's.", {}, {"type": "string"}),
        "exporter": _text("Which PyTorch exporter to use.", enum=["torchscript", "dynamo"]),
        "opset": _key("integer", "The ONNX opset.", minimum=7, maximum=99),
        "precision": _text("The precision. int8 needs `onnx`.", enum=["fp32", "fp16", "int8"]),
        "axes": _table(
            "Inclusive ranges that the file must serve.",
            {axis: _range(axis, limit) for axis, limit in AXIS_LIMITS.items()},
            _range("the axis", OTHER_AXIS_LIMIT),
        ),
        "tolerance": _table(
            "Limits for every output. A table under an output's name sets that output's.",
            {
                **_LIMITS,
                "agreement": _key(
                    "number", "Least share of decisions that agree.", minimum=0, maximum=1
                ),
                "min_samples": _key("integer", "Least number of samples for INT8.", minimum=1),
            },
            _table("One output's limits.", _LIMITS),
        ),
        "samples": {
            **_table(
                "A file or folder of real inputs, or a table with `path`.",
                {
                    "path": _text("The file or folder."),
                    "text": _text("The column that holds the input."),
                    "pair": _text("The column that holds the second text."),
                    "label": _text("The column that holds the label."),
                    "limit": _key("integer", "How many to use.", minimum=1, maximum=MOST_SAMPLES),
                },
            ),
            "type": ["string", "object"],
            "required": ["path"],
        },
        "untrained": _texts("Patterns of weights that the checkpoint may lack."),
        "target": _text("A JetPack profile."),
        "memory_gb": _key("number", "The Jetson module's memory.", exclusiveMinimum=0),
        "budget": _table(
            "Limits that the replay enforces on the device.",
            {
                "latency_ms": _key("number", "Most p95 latency.", exclusiveMinimum=0),
                "memory_mb": _key("number", "Most peak memory.", exclusiveMinimum=0),
            },
        ),
        "extends": _text("Start from this entry, and run its regression cases too."),
    },
)

TARGET = _table(
    "A JetPack profile. One with a built-in name changes only the keys that it gives.",
    {
        "extends": _text("Start from this profile."),
        "tensorrt": _text('The TensorRT version, such as "10.3".', pattern=r"^\d+\.\d+(\.\d+)*$"),
        "onnxruntime": _text("The onnxruntime version, for messages."),
        "max_ir": _key("integer", "The highest IR version that onnxruntime loads.", minimum=3),
        "max_opset": _key("integer", "The highest opset that onnxruntime loads.", minimum=7),
        "provider": _text("The replay's default provider.", enum=["tensorrt", "cuda", "cpu"]),
        "l4t": _texts("Prefixes of the L4T versions that count as this JetPack."),
        "plugins": _texts("Operators that your own TensorRT plugins provide."),
        "replay": _key("boolean", "Whether its Python can run the replay."),
        "source": _text("Where these facts come from."),
        "unconfirmed": _texts("Facts that no source confirms. Each becomes a caveat."),
    },
)

SCHEMA = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "title": "models.toml",
    **_table(
        "The models that qualify gates.",
        {
            "select": _texts("What runs without --model. Absent: every entry."),
            "defaults": {"$ref": "#/$defs/entry"},
            "models": _table("The entries, by name.", {}, {"$ref": "#/$defs/entry"}),
            "targets": _table("Your own JetPack profiles, by name.", {}, TARGET),
        },
    ),
    "$defs": {"entry": ENTRY},
}
