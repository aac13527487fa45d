"""How far one output may be from PyTorch's on one case. Only `limit_for` makes a limit.

In FP32 and FP16, each element may be off by `atol + rtol * scale`, where the scale is the
element's own size or, if larger, the size that is usual at its position. Quantisation is too
coarse to be judged element by element, so there the limit is on the error of each whole row.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from .constants import CAP, FP32_RTOL, INT8_RESOLUTION, MARGIN, WIDEST_TIE
from .policy import Policy


@dataclass(frozen=True)
class Limit:
    """The tolerances that one output is held to on one case."""

    atol: float
    rtol: float
    cosine: float  # The least cosine at which two embeddings agree.
    why: str = ""  # Where the limit comes from, in words for a report.
    flips_allowed: bool = False  # Otherwise one changed decision fails its case.
    # PyTorch's own noise adds the lesser of an amount and a multiple of atol + rtol x scale.
    noise: float = 0.0
    noise_multiple: float = 0.0
    # In a quantised run, the tolerances above only tell near ties, and these are what must hold.
    row: float | None = None  # A share of the row's size.
    element: float | None = None  # A share of the element's scale.
    by_rate: bool = False  # A row that misses counts against a rate, and does not fail its case.

    def tolerance(self, scale: np.ndarray) -> np.ndarray:
        """Return how far apart two values of each scale may be, and still count as the same."""
        without_noise = self.atol + self.rtol * scale
        if not self.noise:
            return without_noise
        return without_noise + np.minimum(self.noise, self.noise_multiple * without_noise)


class Noise(NamedTuple):
    """How far rounding moves PyTorch's own output on a case, with a margin."""

    error: float  # As an absolute amount.
    ratio: float  # As a multiple of the limit without noise.


class UsualError(NamedTuple):
    """The errors that a quantised run stays under on nearly all samples."""

    element: float  # Of a row's worst element, as a share of that element's scale.
    row: float  # Of a whole row, as a share of the row's size.


def limit_for(
    policy: Policy,
    typical: float,
    noise: Noise | None = None,
    on_samples: UsualError | None = None,
    unusual: bool = False,
    by_rate: bool = False,
    sample: bool = True,
) -> Limit:
    """Return the limit for one output on one case.

    Args:
        policy: The tolerances of the output's precision.
        typical: The usual size of the output's values.
        noise: PyTorch's own noise on this case, which widens an FP32 or FP16 limit.
        on_samples: The error on the real samples. It gives a tighter limit for a quantised run
            that must show the graph to be right, though the rounding cannot be taken out of it.
        unusual: Whether the case has unusual content, which doubles the limit from `on_samples`.
        by_rate: Whether a quantised row past the limit only counts against a rate.
        sample: Whether the case's rows are real samples, and not generated inputs.
    """
    # A floor that did not shrink with the output would pass any output that is small enough.
    atol = policy.atol if policy.written else policy.atol * min(1, typical or 1)
    limit = Limit(atol, policy.rtol, policy.cosine, flips_allowed=policy.agreement < 1)
    formula = f"{atol:.3g} + {policy.rtol:.3g} x scale"
    if policy.written:
        return replace(limit, why=f"{formula}, as `tolerance` says")
    if policy.quantised and on_samples is None:
        why = f"{CAP:.0%} of a row's size, the cap on {policy.precision.upper()}'s rounding"
        # Generated inputs often sit on a boundary between classes, where any rounding decides.
        tie_rtol = limit.rtol if sample or not policy.rtol else WIDEST_TIE
        return replace(limit, rtol=tie_rtol, row=CAP, by_rate=by_rate, why=why)
    if policy.quantised and on_samples is not None:
        margin = 2 * MARGIN if unusual else MARGIN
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
