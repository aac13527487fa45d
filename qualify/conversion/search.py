"""Finds the fewest parts to spare: those that cost most accuracy for the work that they do."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from qualify.conversion.calibration import Calibration
from qualify.conversion.mixed_graph import MixedGraph
from qualify.graph.sessions import open_copy
from qualify.portable.judge.result import Result
from qualify.portable.judge.sums import Sums
from qualify.run import Run

MOST_SECONDS = 600
_MOST_GROUPS = 128  # Neighbouring parts are measured together beyond this.
_PROBE_TOKENS = 100
_SECONDS_BETWEEN_LINES = 10


@dataclass
class Part:
    name: str
    nodes: list[ir.Node]
    multiply_adds: int


def search(
    parts: Sequence[Part],
    mixed: MixedGraph,
    calibration: Calibration,
    passes: Callable[[Iterable[Result]], bool],
    run: Run,
) -> dict[str, str]:
    """The parts to spare, each with the reason. One part always stays low."""
    runner, everything = open_copy(mixed.model, run.threads), set(range(len(parts)))
    started = told = time.monotonic()

    def tell(text: str) -> None:
        nonlocal told
        if time.monotonic() - told > _SECONDS_BETWEEN_LINES:
            told = time.monotonic()
            run.progress(f"searching: {text}")

    def in_time() -> bool:
        return time.monotonic() - started < MOST_SECONDS

    def passes_without(spared: list[int]) -> bool:
        return passes(
            calibration.results(runner, calibration.natural, mixed.feed(everything - {*spared}))
        )

    if len(parts) < 2 or not calibration.natural or passes_without([]):
        return {}
    # The lesson that shows most error for its cost.
    seen = zip(
        calibration.natural,
        calibration.results(runner, calibration.natural, mixed.feed(everything)),
    )
    cost = calibration.space.tokens
    probe = max(
        seen, key=lambda pair: _error(pair[1]) / max(cost(pair[0].batch.shape), _PROBE_TOKENS)
    )[0]
    harms, size = dict.fromkeys(everything, 0.0), (len(parts) - 1) // _MOST_GROUPS + 1
    for first in (first for first in range(0, len(parts), size) if in_time()):
        tell(f"measured {first} of {len(parts)} parts")
        group = everything & {*range(first, first + size)}
        (result,) = calibration.results(runner, [probe], mixed.feed(group))
        harms |= dict.fromkeys(group, _error(result))

    # Squared errors add up, and a part costs at least its casts.
    least = sum(part.multiply_adds for part in parts) / len(parts) / 20 + 1
    order = sorted(everything, key=lambda at: -(harms[at] ** 2) / (parts[at].multiply_adds + least))
    failing, passing = 0, len(parts) - 1
    while passing - failing > 1 and in_time():
        middle = min((failing + passing) // 2, 4 * failing + 4)  # Few are usually enough.
        tell(f"trying {middle} of {len(parts)} parts in FP32")
        failing, passing = (
            (failing, middle) if passes_without(order[:middle]) else (middle, passing)
        )
    if not in_time():
        run.caveat(f"The search stopped after {MOST_SECONDS} s, so it may have spared too much.")
    return {
        parts[at].name: f"alone it moves the outputs by {harms[at]:.2%}"
        for at in sorted(order[:passing])
    }


def _error(result: Result) -> float:
    """As a share of the output's size, at the worst output."""
    sums = [Sums([deviation.sums]) for deviation in result.deviations if deviation.sums]
    errors = (part.error / part.size for part in sums if part.size)
    return max(errors, default=0.0) if result.worst.measured else 1.0
