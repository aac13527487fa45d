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
    """One model of models.toml. The fixture `qualify_entry` gives it.

    Every key of the entry is an attribute, such as `checkpoint` or `precision`. An entry with a
    list of precisions is a family, and each precision in it becomes an `Entry` of its own.

    Attributes:
        name: The model's name, which also names its folder in reports/.
        file: The path of models.toml.
        lineage: The names of this entry and of those that it extends.
        family: The name of the entry with the list of precisions, if this is one of them.
        family_quantises: Whether one of that list is quantised.
        default_axes: The axes that only [defaults] gives, which may be meant for other tasks.
        profile: The JetPack profile that `target` names.
    """

    name: str
    file: Path
    lineage: tuple[str, ...] = ()
    family: str = ""
    family_quantises: bool = False
    default_axes: tuple[str, ...] = ()
    profile: Target | None = None

    def where(self, key: str) -> str:
        """Point at one of this entry's keys, for a message.

        Args:
            key: The key, such as "axes.batch".

        Returns:
            Text such as "models.toml: models.sst2.axes.batch".
        """
        return f"{self.file.name}: models.{self.name}.{key}"

    def line_with(self, key: str, changes: Mapping[str, object]) -> str:
        """Return the line of TOML for the table `key`, such as `axes`, with these changes."""
        return f"{key} = {toml(getattr(self, key) | dict(changes))}"

    def path(self, relative: str) -> Path:
        """Find a file or folder that the entry names.

        Args:
            relative: The path as it is written. It may also be absolute, or start with ~.

        Returns:
            The path, taken from the folder of models.toml.
        """
        return self.file.parent / Path(relative).expanduser()

    @property
    def runs_own_code(self) -> bool:
        """Whether the model runs a task of the user's, or code that the checkpoint ships."""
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
        """The ONNX file or folder that the user supplies, or None if qualify exports one."""
        return self.path(self.onnx) if self.onnx else None

    @property
    def policy(self) -> Policy:
        """The limits and rules of the precision that the entry declares. By default, FP32's."""
        return POLICIES.get(self.precision or "", FP32)

    @property
    def converts(self) -> bool:
        """Whether qualify makes a file in low precision."""
        return not (self.onnx or self.policy.exact)

    @property
    def gates(self) -> dict[str, float]:
        """The bounds that the entry sets on metrics, by key, such as {"max_wer": 0.1}."""
        return {key: bound for key in GATES if (bound := getattr(self, key)) is not None}

    @property
    def calibrates(self) -> bool:
        """Whether calibration inputs are chosen, for this entry or for another of its family."""
        return self.converts or self.family_quantises

    @property
    def sets_samples_apart(self) -> bool:
        """Whether the samples that calibrate are kept from judging the file.

        They are for INT8, which fits its scales to them, and so for all of its family, which is
        judged on the same samples. FP16 fits nothing, so its samples merely do not count as new.
        """
        return self.family_quantises or self.quantises

    @property
    def quantises(self) -> bool:
        """Whether qualify itself makes a quantised file for this entry."""
        return self.converts and self.policy.quantised

    @property
    def takes_fp16_scales(self) -> bool:
        """Whether the target lets a Q/DQ pair have FP16 scales. It does if there is no target."""
        return not self.profile or self.profile.takes_fp16_scales

    @property
    def takes_int8_depthwise(self) -> bool:
        """Whether the target can run a depthwise convolution in INT8.

        TensorRT 8 often fails to build one, with "Could not find any implementation".
        """
        return not (self.profile and self.provider == "tensorrt" and self.profile.before("10.0"))

    @property
    def provider(self) -> str:
        """What runs the file on the device by default: "tensorrt", "cuda" or "cpu"."""
        if self.profile:
            return self.profile.provider
        return "tensorrt" if self.runtime == "tensorrt" or self.engine == "fp16" else "cpu"

    @property
    def fleet(self) -> list[Module]:
        """The Jetson modules that `modules` names."""
        return [MODULES[name] for name in dict.fromkeys(self.modules)]

    @property
    def keys_written(self) -> dict[str, object]:
        """The keys that the entry, its defaults or the command line set, alike on any machine."""
        return self.model_dump(include=set(EntryKeys.model_fields), exclude_unset=True)

    @property
    def as_written(self) -> str:
        """`keys_written` as text, by which two entries can be compared."""
        return repr(self.keys_written)

    def _limits(self, output: str) -> dict[str, float]:
        """Return what `tolerance` sets for an output. Its own table overrides the general keys."""
        written = self.tolerance.written()
        general = {key: value for key, value in written.items() if not isinstance(value, dict)}
        if output in (self.tolerance.model_extra or ()):
            return general | written[output]
        return general

    def sets_limit(self, output: str) -> bool:
        """Return whether the entry sets the output's atol or rtol, which is then never widened."""
        return bool(self._limits(output).keys() & {"atol", "rtol"})

    def amend(self, policy: Policy, output: str = "") -> Policy:
        """Return the policy with the changes that `tolerance` makes, for `output` if given."""
        if self.sets_limit(output):
            policy = replace(policy, written=True, gain=None)
        return replace(policy, **self._limits(output))  # type: ignore[arg-type]
