"""Reads data/parser_rules.toml: the limits of each release of TensorRT's ONNX parser."""

import tomllib
from functools import cache
from pathlib import Path
from typing import Literal

from pydantic import BaseModel


class ParserRule(BaseModel, extra="forbid", frozen=True):
    """One thing that TensorRT's parser refuses or misreads.

    A node breaks the rule when every condition that is written holds.

    Attributes:
        problem: What goes wrong, worded to follow a name such as "TensorRT 10.3".
        fix: What the user can do about it.
        source: Where the fact comes from.
        operators: The operators that the rule is for. By default, all.
        since: The first release of TensorRT that has the problem.
        before: The first release that no longer has it.
        caveat: Whether it only warns, because the sources leave doubt or only some files suffer.
        folded: Whether onnxruntime can fold the node away before TensorRT sees it.
        has: The node has this attribute.
        equal: Each of these attributes has one of the listed values.
        other_than: Each of these attributes is set, and holds some value that is not listed.
        most_outputs: The node has more outputs than this.
        inputs: The indices of the inputs, one of which must meet the conditions below. By default,
            any input or output may.
        types: The tensor has one of these types.
        least_rank: The tensor's rank is known, and is below this or above `most_rank`.
        most_rank: The greatest rank that the parser takes.
        needs: What the parser needs and the tensor is not: "stored" in the file, or "unfed", which
            is free of the values of the graph's inputs.
    """

    problem: str
    fix: str
    source: str
    operators: list[str] = []
    since: str = "0"
    before: str = "999"
    caveat: bool = False
    folded: bool = False

    # Conditions on the node.
    has: str | None = None
    equal: dict[str, list[str | float]] = {}
    other_than: dict[str, list[str | float]] = {}
    most_outputs: int | None = None

    # Conditions on one of its tensors.
    inputs: list[int] = []
    types: list[str] = []
    least_rank: int = 0
    most_rank: int | None = None
    needs: Literal["stored", "unfed"] | None = None


class ParserLimits(BaseModel, extra="forbid", frozen=True):
    """The whole file: the first release that takes each element type, and the rules."""

    types: dict[str, str]
    rules: list[ParserRule]


@cache
def parser_limits() -> ParserLimits:
    text = (Path(__file__).with_name("data") / "parser_rules.toml").read_text(encoding="utf-8")
    return ParserLimits(**tomllib.loads(text))
