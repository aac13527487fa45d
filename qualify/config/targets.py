"""JetPack profiles: the built-in ones, and those that models.toml changes or adds."""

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
_DATA = Path(__file__).with_name("data")


class Parser(NamedTuple):
    """What a release of TensorRT's ONNX parser takes."""

    operators: set[str]
    min_opset: int
    max_opset: int
    source: str


class Target(TargetKeys):
    name: str
    later_patches: bool = True  # Not where the user has listed the L4T versions.

    def before(self, version: str) -> bool:
        return release(self.tensorrt) < release(version)

    def runs_on(self, module: Module) -> bool:
        """Whether the module takes this JetPack. One that lists no L4T may be for any."""
        majors = {prefix.partition(".")[0] for prefix in self.l4t}
        return not majors or any(str(major) in majors for major in module.chip.l4t_majors)

    def needs_onnxruntime(self, runtime: str | None) -> bool:
        """Whether it may be what loads the file, so that its ceilings bind."""
        return (self.provider, runtime) != ("tensorrt", "tensorrt")

    @property
    def takes_fp16_scales(self) -> bool:
        """Whether a Q/DQ pair may work on FP16. TensorRT 8 reads any step as FP32."""
        return self.provider == "tensorrt" and not self.before("10.0")

    @property
    def parser(self) -> Parser:
        """The newest known one that is no newer than this target's."""
        known = [table for table in _parsers() if not self.before(table["version"])]
        tables = known or _parsers()[:1]
        operators = {op for table in tables for op in table["adds"]}
        return Parser(operators, *(tables[-1][key] for key in Parser._fields[1:]))

    @property
    def default_opset(self) -> int:
        if self.provider != "tensorrt":
            return min(18, self.max_opset)
        # From opset 17 the exporter writes the fused norm.
        fused = "LayerNormalization" in self.parser.operators
        return min(18 if fused else 16, self.max_opset, self.parser.max_opset)


@cache
def _parsers() -> Any:
    return json.loads((_DATA / "tensorrt.json").read_bytes())


def load_targets(own: dict[str, TargetKeys], file: Path) -> dict[str, Target]:
    built_in = tomllib.loads((_DATA / "jetpack.toml").read_text(encoding="utf-8"))

    def table(name: str, seen: tuple[str, ...]) -> dict[str, Any]:
        keys = own.get(name, TargetKeys()).written()
        parent = keys.pop("extends", name)
        base = built_in.get(name, {})
        if parent in seen:
            chain = " -> ".join((*seen, name, parent))
            raise ConfigError(f"{file}: targets.{name}.extends: {chain} is a cycle. Remove a link.")
        if parent != name:
            if parent not in own | built_in:
                advice = suggest(parent, own | built_in)
                raise ConfigError(f"{file}: targets.{name}.extends: no target {parent!r}. {advice}")
            base = table(parent, (*seen, name))
        if keys and base and "source" not in keys:
            keys["source"] = f"{base.get('source', file.name)}; {file.name} sets {', '.join(keys)}"
        return base | keys | ({"later_patches": False} if "l4t" in keys else {})

    targets = {}
    for name in built_in | own:
        keys = table(name, ())
        for key in ("tensorrt", "max_ir", "max_opset"):
            if key not in keys:
                raise ConfigError(f"{file}: targets.{name}: add {key!r}, or `extends` a target.")
        targets[name] = Target(name=name, **keys)
    return targets
