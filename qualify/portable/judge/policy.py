"""The tolerances that each precision (FP32, FP16 or a quantised format) is allowed.

`Arithmetic` says how much reduced precision a graph has on the way to an output, and `policy_for`
turns that into a `Policy`. An output behind a few FP16 tensors gets tighter tolerances than one
behind hundreds.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Iterable

from . import constants as c


@dataclass(frozen=True)
class Arithmetic:
    """How much reduced precision a graph has on the way to one output."""

    roundings: int = 0  # Tensors that are computed or stored in FP16.
    quantised: bool = False
    floats: int = 0  # Tensors that a build with --fp16 may round as well.
    on_a_grid: bool = False  # The output itself is quantised.
    quantised_to: str = "int8"  # If it is quantised: the narrowest format on the way.


@dataclass(frozen=True)
class Policy:
    """How closely an output must agree with PyTorch's. The defaults are those of FP32."""

    precision: str  # Such as "fp32" or "int8".
    atol: float = c.FP32_ATOL
    rtol: float = c.FP32_RTOL
    cosine: float = c.FP32_COSINE  # The least cosine at which two embeddings agree.
    agreement: float = 1.0  # The share of decisions that must be PyTorch's.
    min_samples: int = 0  # How many real samples a verdict needs.
    gain: float | None = c.GAIN  # How much too large or small an output may be on the whole.
    resolution: float = c.NOISE_MARGIN * c.FP32_ATOL  # Less variation may be rounded away.
    noise: float = c.NOISE_MARGIN * c.FP32_EPSILON  # What rounding may do to a module's result.
    half: bool = False  # It computes in FP16. A CPU hides that rounding, so it is simulated.
    quantised: bool = False
    any_layer_half: bool = False  # The engine is built with --fp16, whatever the file's types.
    written: bool = False  # The user wrote atol or rtol, which then hold to the letter.
    min_inputs: int = c.LEAST_INPUTS  # How many distinct inputs a verdict needs, of any origin.

    @property
    def exact(self) -> bool:
        """Whether nothing but float32 rounding separates the file from PyTorch."""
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
    """Return the narrowest of these quantised formats, which names a file that mixes them."""
    return max(formats, key=QUANTISED_FORMATS.index, default="int8")


def policy_for(outputs: Iterable[Arithmetic], engine: str = "typed") -> Policy:
    """Return the loosest policy that any of these outputs needs.

    `engine` is "typed" if TensorRT keeps the file's types, or "fp16" if it is built with --fp16.
    """
    outputs = list(outputs)
    if engine == "fp16":
        # Any float tensor may then be rounded too, but the file keeps its own precision's name.
        as_built = [replace(out, roundings=out.roundings + out.floats) for out in outputs]
        precision = policy_for(outputs).precision
        return replace(policy_for(as_built), precision=precision, half=True, any_layer_half=True)
    roundings = max([0, *(output.roundings for output in outputs)])
    if any(output.quantised for output in outputs):
        float_policy = FP16 if roundings else FP32
        grid_resolution = c.INT8_RESOLUTION if any(output.on_a_grid for output in outputs) else 0
        resolution = max(grid_resolution, float_policy.resolution)
        name = narrowest(output.quantised_to for output in outputs)
        return replace(INT8, precision=name, half=bool(roundings), resolution=resolution)
    if not roundings:
        return FP32
    # Independent roundings add up as the root of their number, up to FP16's whole tolerance.
    share = min(1.0, c.FP16_RTOL_OF_ONE_ROUNDING * roundings**0.5 / FP16.rtol)
    return replace(FP16, atol=share * FP16.atol, rtol=share * FP16.rtol, noise=share * FP16.noise)
