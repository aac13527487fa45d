"""Reads data/parser_rules.toml: the limits of each release of TensorRT's ONNX parser."""

import tomllib
from functools import cache
from pathlib import Path
from typing import Literal

from pydantic import BaseModel


class ParserRule(BaseModel, extra="forbid", frozen=True):
    """A node breaks it when every condition that is written holds."""

    problem: str  # It follows "TensorRT 10.3".
    fix: str
    source: str
    operators: list[str] = []  # By default, all.
    since: str = "0"
    before: str = "999"
    caveat: bool = False  # The sources leave doubt, or it harms only some files.
    folded: bool = False  # onnxruntime folds constants, which spares TensorRT the node.

    has: str | None = None  # The node has this attribute.
    equal: dict[str, list[str | float]] = {}  # The attribute is one of these.
    other_than: dict[str, list[str | float]] = {}  # It is set, and holds some other value.
    most_outputs: int | None = None  # It has more.

    # One of these inputs is given, and meets the rest. By default, any input or output does.
    inputs: list[int] = []
    types: list[str] = []
    least_rank: int = 0  # Its rank is known, and outside these.
    most_rank: int | None = None
    # It is not "stored" in the file, or not "unfed": free of the values of the graph's inputs.
    needs: Literal["stored", "unfed"] | None = None


class ParserLimits(BaseModel, extra="forbid", frozen=True):
    types: dict[str, str]
    rules: list[ParserRule]


@cache
def parser_limits() -> ParserLimits:
    text = (Path(__file__).with_name("data") / "parser_rules.toml").read_text(encoding="utf-8")
    return ParserLimits(**tomllib.loads(text))
