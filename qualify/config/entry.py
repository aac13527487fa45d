"""One entry of models.toml, with its defaults and overrides applied. `Entry` is public."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from qualify.config.keys import GATES, TASKS, EntryKeys
from qualify.config.targets import Target
from qualify.config.toml_lines import toml
from qualify.portable.judge.policy import FP32, POLICIES, Policy
from qualify.portable.modules import MODULES, Module
from qualify.task import Axis


class Entry(EntryKeys):
    name: str
    file: Path
    lineage: tuple[str, ...] = ()  # This entry and those that it extends.
    family: str = ""  # The entry whose list of precisions it is one of.
    family_quantises: bool = False
    default_axes: tuple[str, ...] = ()  # Those of [defaults], which may be meant for other tasks.
    profile: Target | None = None  # What `target` names.

    def where(self, key: str) -> str:
        """How messages point at one of this entry's keys."""
        return f"{self.file.name}: models.{self.name}.{key}"

    def line_with(self, key: str, changes: Mapping[str, object]) -> str:
        """The line for one of its tables, with these values changed."""
        return f"{key} = {toml(getattr(self, key) | dict(changes))}"

    def path(self, relative: str) -> Path:
        return self.file.parent / Path(relative).expanduser()

    @property
    def runs_own_code(self) -> bool:
        """Whether a task of the user's, or the checkpoint's code, comes in."""
        return self.task not in TASKS or self.trust_remote_code

    @property
    def has_model(self) -> bool:
        """False for an ONNX file that comes without the model that it was exported from."""
        return bool(self.checkpoint)

    @property
    def unpadded_axes(self) -> list[str]:
        """The axes along which the entry says that no row is ever padded."""
        return [name for name, written in self.axes.items() if not Axis.of(written).pads]

    @property
    def supplied(self) -> Path | None:
        return self.path(self.onnx) if self.onnx else None

    @property
    def policy(self) -> Policy:
        """That of the precision that the entry declares."""
        return POLICIES.get(self.precision or "", FP32)

    @property
    def converts(self) -> bool:
        """Whether qualify makes a file in low precision."""
        return not (self.onnx or self.policy.exact)

    @property
    def gates(self) -> dict[str, float]:
        """The bounds that it sets on metrics, by key."""
        return {key: bound for key in GATES if (bound := getattr(self, key)) is not None}

    @property
    def calibrates(self) -> bool:
        """Whether some inputs are chosen for a conversion, its own or another of its family's."""
        return self.converts or self.family_quantises

    @property
    def sets_samples_apart(self) -> bool:
        """Whether the samples that calibrate do not judge. A family is judged on the same ones.

        INT8 fits its scales to them. FP16 fits nothing, so they only do not count as new inputs.
        """
        return self.family_quantises or self.quantises

    @property
    def quantises(self) -> bool:
        """Whether qualify itself makes a quantised file for this entry."""
        return self.converts and self.policy.quantised

    @property
    def takes_fp16_scales(self) -> bool:
        return not self.profile or self.profile.takes_fp16_scales

    @property
    def takes_int8_depthwise(self) -> bool:
        """TensorRT 8 often fails to build one, with "Could not find any implementation"."""
        return not (self.profile and self.provider == "tensorrt" and self.profile.before("10.0"))

    @property
    def provider(self) -> str:
        if self.profile:
            return self.profile.provider
        return "tensorrt" if self.runtime == "tensorrt" or self.engine == "fp16" else "cpu"

    @property
    def fleet(self) -> list[Module]:
        """The modules that `modules` names."""
        return [MODULES[name] for name in dict.fromkeys(self.modules)]

    @property
    def keys_written(self) -> dict[str, object]:
        """With those of its defaults and overrides. They are the same on every machine."""
        return self.model_dump(include=set(EntryKeys.model_fields), exclude_unset=True)

    @property
    def as_written(self) -> str:
        return repr(self.keys_written)

    def _limits(self, output: str) -> dict[str, float]:
        written = self.tolerance.written()
        general = {key: value for key, value in written.items() if not isinstance(value, dict)}
        return general | (written[output] if output in (self.tolerance.model_extra or ()) else {})

    def sets_limit(self, output: str) -> bool:
        """Whether the entry writes the output's atol or rtol, which then holds to the letter."""
        return bool(self._limits(output).keys() & {"atol", "rtol"})

    def amend(self, policy: Policy, output: str = "") -> Policy:
        """The policy with what `tolerance` writes."""
        own = replace(policy, written=True, gain=None) if self.sets_limit(output) else policy
        return replace(own, **self._limits(output))  # type: ignore[arg-type]
