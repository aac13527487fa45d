"""How far one output may be from PyTorch's on one case. Only `limit_for` makes a limit."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from .constants import CAP, FP32_RTOL, INT8_RESOLUTION, MARGIN, WIDEST_TIE
from .policy import Policy


@dataclass(frozen=True)
class Limit:
    atol: float
    rtol: float
    cosine: float
    why: str = ""
    flips_allowed: bool = False  # Otherwise one changed decision fails its case.
    # PyTorch's own noise adds the lesser of an amount and a multiple of atol + rtol x scale.
    noise: float = 0.0
    noise_multiple: float = 0.0
    # With INT8's rounding in a run, the above only tell ties, and these are what must hold.
    row: float | None = None  # A share of the row's size.
    element: float | None = None  # A share of the element's scale.
    by_rate: bool = False  # A row that misses counts against a rate, and does not fail its case.

    def tolerance(self, scale: np.ndarray) -> np.ndarray:
        """Two values that are this close are the same."""
        plain = self.atol + self.rtol * scale
        return plain + np.minimum(self.noise, self.noise_multiple * plain) if self.noise else plain


class Noise(NamedTuple):
    """How far rounding moves PyTorch's own output on a case, with a margin."""

    error: float
    ratio: float  # The same, in limits.


class UsualError(NamedTuple):
    """What a quantised run stays under on nearly all samples."""

    element: float
    row: float


def limit_for(
    policy: Policy,
    typical: float,
    noise: Noise | None = None,
    on_samples: UsualError | None = None,
    unusual: bool = False,
    by_rate: bool = False,
    sample: bool = True,
) -> Limit:
    """`on_samples` is for a run that must show the graph right with rounding still in it."""
    # A floor that did not shrink with the output would pass any output that is small enough.
    atol = policy.atol * (1 if policy.written else min(1, typical or 1))
    limit = Limit(atol, policy.rtol, policy.cosine, flips_allowed=policy.agreement < 1)
    formula = f"{atol:.3g} + {policy.rtol:.3g} x scale"
    if policy.written:
        return replace(limit, why=f"{formula}, as `tolerance` says")
    if policy.quantised and on_samples is None:
        why = f"{CAP:.0%} of a row's size, the cap on {policy.precision.upper()}'s rounding"
        # Generated inputs often sit on a boundary between classes, where any rounding decides.
        tie = limit.rtol if sample or not policy.rtol else WIDEST_TIE
        return replace(limit, rtol=tie, row=CAP, by_rate=by_rate, why=why)
    if policy.quantised and on_samples is not None:
        margin = MARGIN * (2 if unusual else 1)
        row = min(CAP, margin * max(on_samples.row, INT8_RESOLUTION))
        element = margin * max(on_samples.element, FP32_RTOL) if policy.rtol else None
        why = f"{margin} times the error on the samples, and at most {CAP:.0%} of a row's size"
        return replace(limit, row=row, element=element, by_rate=by_rate, why=why)
    if not policy.rtol:
        return replace(limit, why="none, since integers are exact")
    why = f"{formula}, for {'FP16' if policy.half else 'FP32'}"
    if noise is None:
        return replace(limit, why=why)
    multiple = min(noise.ratio, WIDEST_TIE / policy.rtol)
    why += f", and up to {noise.error:.3g} for PyTorch's own noise on this case"
    return replace(limit, noise=noise.error, noise_multiple=multiple, why=why)
