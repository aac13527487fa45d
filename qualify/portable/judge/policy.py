"""What each precision is allowed.

Code that treats precisions differently asks a `Policy`, so that it need not know their names.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Iterable

from . import constants as c


@dataclass(frozen=True)
class Arithmetic:
    """The reduced precision on the way to one output."""

    roundings: int = 0  # Tensors that are computed or stored in FP16.
    quantised: bool = False
    floats: int = 0  # Tensors that a build with --fp16 may round as well.
    on_a_grid: bool = False  # The output itself is quantised.
    quantised_to: str = "int8"  # If it is quantised: the narrowest format on the way.


@dataclass(frozen=True)
class Policy:
    precision: str
    atol: float = c.FP32_ATOL
    rtol: float = c.FP32_RTOL
    cosine: float = c.FP32_COSINE
    agreement: float = 1.0
    min_samples: int = 0
    gain: float | None = c.GAIN  # How much too large or small an output may be on the whole.
    resolution: float = c.NOISE_MARGIN * c.FP32_ATOL  # Less variation may be rounded away.
    noise: float = c.NOISE_MARGIN * c.FP32_EPSILON  # What rounding may do to a module's result.
    half: bool = False  # A CPU hides FP16's rounding, so that is simulated.
    quantised: bool = False
    any_layer_half: bool = False  # The engine is built with --fp16, whatever the file's types.
    written: bool = False  # The entry gives atol or rtol, which then hold to the letter.
    min_inputs: int = c.LEAST_INPUTS

    @property
    def exact(self) -> bool:
        """Whether nothing but float32 rounding parts the file from PyTorch."""
        return not (self.half or self.quantised)

    @property
    def trusts_samples_only(self) -> bool:
        """Whether rates are taken on real samples alone, since calibration fits only their like."""
        return self.quantised

    @property
    def widest_tie(self) -> float:
        """The relative gap below which rounding may swap two values."""
        return c.WIDEST_TIE if self.quantised else min(c.WIDEST_TIE, self.rtol)

    @property
    def allows_for_noise(self) -> bool:
        """Whether the limit widens on inputs where PyTorch itself amplifies rounding."""
        return bool(self.rtol) and not (self.quantised or self.written)


FP32 = Policy("fp32")
FP16 = Policy(
    "fp16",
    c.FP16_ATOL,
    c.FP16_RTOL,
    c.FP16_COSINE,
    resolution=c.MARGIN * c.FP16_ROUNDOFF,
    noise=c.STANDARD_ERRORS * c.FP16_ROUNDOFF,
    half=True,
)
INT8 = Policy(
    "int8",
    cosine=c.INT8_AGREEMENT,
    agreement=c.INT8_AGREEMENT,
    min_samples=c.INT8_SAMPLES,
    gain=c.INT8_GAIN,
    quantised=True,
)
QUANTISED_FORMATS = ("int8", "fp8", "int4", "fp4")  # The widest first. One policy judges them all.
POLICIES = {policy.precision: policy for policy in (FP32, FP16, INT8)}


def narrowest(formats: Iterable[str]) -> str:
    """The name of a file that is quantised to these formats."""
    return max(formats, key=QUANTISED_FORMATS.index, default="int8")


def policy_for(outputs: Iterable[Arithmetic], engine: str = "typed") -> Policy:
    """The loosest that any of these outputs needs."""
    found = list(outputs)
    if engine == "fp16":
        built = policy_for(replace(out, roundings=out.roundings + out.floats) for out in found)
        return replace(built, precision=policy_for(found).precision, half=True, any_layer_half=True)
    roundings = max([0, *(output.roundings for output in found)])
    if any(output.quantised for output in found):
        step = c.INT8_RESOLUTION if any(output.on_a_grid for output in found) else 0
        resolution = max(step, (FP16 if roundings else FP32).resolution)
        name = narrowest(output.quantised_to for output in found)
        return replace(INT8, precision=name, half=bool(roundings), resolution=resolution)
    share = min(1.0, c.FP16_RTOL_OF_ONE_ROUNDING * roundings**0.5 / FP16.rtol)
    half = replace(FP16, atol=share * FP16.atol, rtol=share * FP16.rtol, noise=share * FP16.noise)
    return half if roundings else FP32
