"""JetPack profiles: the built-in ones, and those that models.toml changes or adds.

A profile, or target, says which TensorRT and onnxruntime a JetPack release has. The built-in ones
are in data/jetpack.toml, and data/tensorrt.json has the operators that each TensorRT release adds.
"""

import json
import tomllib
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from qualify.config.keys import TargetKeys
from qualify.errors import ConfigError, suggest
from qualify.portable.modules import Module
from qualify.portable.runners.build import release

FP16_SCALES_OPSET = 19  # The first in which a Q/DQ pair takes FP16.
_PREFERRED_OPSET = 18
_LAST_OPSET_WITHOUT_LAYER_NORM = 16  # After it, the exporter writes LayerNormalization.
_DATA = Path(__file__).with_name("data")


class Parser(NamedTuple):
    """What a release of TensorRT's ONNX parser takes."""

    operators: set[str]
    min_opset: int
    max_opset: int
    source: str


class Target(TargetKeys):
    """One JetPack profile, with all that it inherits."""

    name: str
    # Whether a later patch of L4T counts as this JetPack. None does if the user lists versions.
    later_patches: bool = True

    def before(self, version: str) -> bool:
        """Return whether the target's TensorRT is older than `version`, such as "10.0"."""
        return release(self.tensorrt) < release(version)

    def runs_on(self, module: Module) -> bool:
        """Return whether a Jetson module takes this JetPack. Any does if no L4T is listed."""
        majors = {prefix.partition(".")[0] for prefix in self.l4t}
        return not majors or any(str(major) in majors for major in module.chip.l4t_majors)

    def needs_onnxruntime(self, runtime: str | None) -> bool:
        """Return whether onnxruntime may load the file, so that its IR and opset limits apply."""
        return self.provider != "tensorrt" or runtime != "tensorrt"

    @property
    def takes_fp16_scales(self) -> bool:
        """Whether a Q/DQ pair may work on FP16. TensorRT 8 reads any scale as FP32."""
        return self.provider == "tensorrt" and not self.before("10.0")

    @property
    def parser(self) -> Parser:
        """The newest known parser that is no newer than this target's, or else the oldest."""
        known = [table for table in _parsers() if not self.before(table["version"])]
        tables = known or _parsers()[:1]
        operators = {op for table in tables for op in table["adds"]}
        newest = tables[-1]
        return Parser(operators, newest["min_opset"], newest["max_opset"], newest["source"])

    @property
    def default_opset(self) -> int:
        """The opset to export with, for an entry that names none."""
        if self.provider != "tensorrt":
            return min(_PREFERRED_OPSET, self.max_opset)
        has_layer_norm = "LayerNormalization" in self.parser.operators
        wanted = _PREFERRED_OPSET if has_layer_norm else _LAST_OPSET_WITHOUT_LAYER_NORM
        return min(wanted, self.max_opset, self.parser.max_opset)


@cache
def _parsers() -> Any:
    """Return the table of each known release of TensorRT's parser, the oldest first."""
    return json.loads((_DATA / "tensorrt.json").read_bytes())


def load_targets(written: dict[str, TargetKeys], file: Path) -> dict[str, Target]:
    """Return every target by name: the built-in ones, and those that are `written` in `file`."""
    built_in = tomllib.loads((_DATA / "jetpack.toml").read_text(encoding="utf-8"))

    def table(name: str, seen: tuple[str, ...]) -> dict[str, Any]:
        """Return a target's keys over those that it inherits. `seen` are those that extend it."""
        keys = written.get(name, TargetKeys()).written()
        parent = keys.pop("extends", name)
        base = built_in.get(name, {})
        if parent in seen:
            chain = " -> ".join((*seen, name, parent))
            raise ConfigError(f"{file}: targets.{name}.extends: {chain} is a cycle. Remove a link.")
        if parent != name:
            if parent not in written | built_in:
                advice = suggest(parent, written | built_in)
                raise ConfigError(f"{file}: targets.{name}.extends: no target {parent!r}. {advice}")
            base = table(parent, (*seen, name))
        if keys and base and "source" not in keys:
            keys["source"] = f"{base.get('source', file.name)}; {file.name} sets {', '.join(keys)}"
        if "l4t" in keys:
            keys["later_patches"] = False
        return base | keys

    targets = {}
    for name in built_in | written:
        keys = table(name, ())
        for key in ("tensorrt", "max_ir", "max_opset"):
            if key not in keys:
                raise ConfigError(f"{file}: targets.{name}: add {key!r}, or `extends` a target.")
        targets[name] = Target(name=name, **keys)
    return targets
