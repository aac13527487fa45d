"""Finds the fewest parts to spare: those that cost most accuracy for the work that they do."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qualify.conversion.calibration import Calibration, Lesson, Trial
from qualify.conversion.mixed_graph import MixedGraph
from qualify.conversion.strain import strain
from qualify.graph.sessions import open_copy
from qualify.portable.judge.result import Result
from qualify.portable.judge.sums import Sums
from qualify.run import Run

MOST_SECONDS = 600
_MOST_GROUPS = 128  # Neighbouring parts are measured together beyond this.
_PROBE_TOKENS = 100
_AIM, _NEAR_ENOUGH = 0.92, 0.8  # Of the most strain.
_SECONDS_BETWEEN_LINES = 10


@dataclass
class Part:
    name: str
    cost: int  # Of sparing it: its multiply-adds.


class Search:
    def __init__(self, mixed: MixedGraph, calibration: Calibration, run: Run) -> None:
        self._mixed, self._calibration, self._run = mixed, calibration, run
        self._runner = open_copy(mixed.model, run.threads)
        self._started = self._told = time.monotonic()

    def spared(self, parts: Sequence[Part]) -> dict[str, str]:
        """Each with the reason. One part always stays low."""
        lessons, every = self._calibration.natural, set(range(len(parts)))
        trials = self._trials(lessons if parts[1:] else [], every)
        if (now := strain(self._calibration, trials)) <= 1:
            return {}
        harms = self._harms(self._probe(trials), len(parts))
        # Squared errors add up, and a part costs at least its casts.
        least = sum(part.cost for part in parts) / len(parts) / 20 + 1
        order = sorted(every, key=lambda at: -(harms[at] ** 2) / (parts[at].cost + least))
        left = np.sqrt(np.cumsum(np.square(harms[order])[::-1])[::-1])  # When so many are spared.
        count, failing, passing = 0, 0, len(parts) - 1
        while passing - failing > 1 and not _NEAR_ENOUGH < now <= 1 and self._in_time():
            if 0 < now < math.inf and left[count]:
                count = int((left > _AIM * left[count] / now).sum())
            else:
                count = (failing + passing) // 2
            count = min(max(count, failing + 1), passing - 1)
            self._tell(f"sparing {count} of {len(parts)} parts")
            now = strain(self._calibration, self._trials(lessons, set(order[count:])))
            failing, passing = (failing, count) if now <= 1 else (count, passing)
        if not self._in_time():
            text = f"The search stopped after {MOST_SECONDS} s, so it may have spared too much."
            self._run.caveat("search-stopped", text)
        return {
            parts[at].name: f"alone it moves the outputs by {harms[at]:.2%}"
            for at in sorted(order[:passing])
        }

    def _trials(self, lessons: list[Lesson], low: set[int]) -> list[Trial]:
        switches = self._mixed.feed(low)
        return [self._calibration.trial(self._runner, lesson, switches) for lesson in lessons]

    def _probe(self, trials: list[Trial]) -> list[Lesson]:
        """The lesson that shows most error for its cost, among those that matter most."""
        cost, samples = self._calibration.space.tokens, [t for t in trials if t.result.sample]

        def worth(trial: Trial) -> float:
            return _error(trial.result) / max(cost(trial.lesson.batch.shape), _PROBE_TOKENS)

        worst = max(trial.result.worst.ratio for trial in trials)
        fair = [t for t in trials if t.result.fault or 2 * t.result.worst.ratio >= worst]
        if self._calibration.quantised and samples and not any(t.result.fault for t in fair):
            fair = samples  # They judge INT8.
        return [max(fair, key=worth).lesson]

    def _harms(self, probe: list[Lesson], parts: int) -> np.ndarray:
        harms, size = np.zeros(parts), (parts - 1) // _MOST_GROUPS + 1
        for first in (first for first in range(0, parts, size) if self._in_time()):
            self._tell(f"measured {first} of {parts} parts")
            trials = self._trials(probe, {*range(first, first + size)})
            harms[first : first + size] = np.mean([_error(trial.result) for trial in trials])
        return harms

    def _in_time(self) -> bool:
        return time.monotonic() - self._started < MOST_SECONDS

    def _tell(self, text: str) -> None:
        if time.monotonic() - self._told > _SECONDS_BETWEEN_LINES:
            self._told = time.monotonic()
            self._run.progress(f"searching: {text}")


def _error(result: Result) -> float:
    """As a share of the output's size, at the worst output."""
    sums = [Sums([deviation.sums]) for deviation in result.deviations if deviation.sums]
    errors = (part.error / part.size for part in sums if part.size)
    return max(errors, default=0.0) if result.worst.measured else 1.0
