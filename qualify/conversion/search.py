"""Finds the fewest blocks to spare: those that cost most accuracy for the work that they do."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qualify.conversion.calibration import Calibration, CalibrationBatch, TrialResult
from qualify.conversion.error_budget import budget_share
from qualify.conversion.mixed_graph import MixedGraph
from qualify.graph.sessions import open_copy
from qualify.portable.judge.result import Result
from qualify.portable.judge.sums import Sums
from qualify.run import Run

_MOST_ESTIMATES = 6  # Of how many blocks to spare. After these, the search halves what is left.
_MOST_GROUPS = 128  # Neighbouring blocks are measured together beyond this.
_PROBE_TOKENS = 100
_AIM, _NEAR_ENOUGH = 0.92, 0.8  # Of the most strain.


@dataclass
class Block:
    name: str
    cost: int  # Of sparing it: its multiply-adds.


class Search:
    def __init__(self, mixed: MixedGraph, calibration: Calibration, run: Run) -> None:
        self._mixed, self._calibration = mixed, calibration
        self._runner = open_copy(mixed.model, run.threads)
        self._beat = run.heartbeat()

    def spared(self, blocks: Sequence[Block]) -> dict[str, str]:
        """Each with the reason. One block always stays low."""
        batches, every = self._calibration.natural, set(range(len(blocks)))
        trials = self._trials(batches if blocks[1:] else [], every)
        if (now := budget_share(self._calibration, trials)) <= 1:
            return {}
        harms = self._harms(self._probe(trials), len(blocks))
        # Squared errors add up, and a block costs at least its casts.
        least = sum(block.cost for block in blocks) / len(blocks) / 20 + 1
        order = sorted(every, key=lambda at: -(harms[at] ** 2) / (blocks[at].cost + least))
        left = np.sqrt(np.cumsum(np.square(harms[order])[::-1])[::-1])  # When so many are spared.
        count, failing, passing = 0, 0, len(blocks) - 1
        estimates = 0
        while passing - failing > 1 and not _NEAR_ENOUGH < now <= 1:
            if estimates < _MOST_ESTIMATES and 0 < now < math.inf and left[count]:
                estimates += 1
                count = int((left > _AIM * left[count] / now).sum())
            else:
                count = (failing + passing) // 2
            count = min(max(count, failing + 1), passing - 1)
            self._beat(f"searching: sparing {count} of {len(blocks)} blocks")
            now = budget_share(self._calibration, self._trials(batches, set(order[count:])))
            failing, passing = (failing, count) if now <= 1 else (count, passing)
        return {
            blocks[at].name: f"alone it moves the outputs by {harms[at]:.2%}"
            for at in sorted(order[:passing])
        }

    def _trials(self, batches: list[CalibrationBatch], low: set[int]) -> list[TrialResult]:
        switches = self._mixed.feed(low)
        return [
            self._calibration.trial(self._runner, calibration_batch, switches)
            for calibration_batch in batches
        ]

    def _probe(self, trials: list[TrialResult]) -> list[CalibrationBatch]:
        """The lesson that shows most error for its cost, among those that matter most."""
        cost, samples = self._calibration.space.tokens, [t for t in trials if t.result.sample]

        def worth(trial: TrialResult) -> float:
            return _error(trial.result) / max(
                cost(trial.calibration_batch.batch.shape), _PROBE_TOKENS
            )

        worst = max(trial.result.worst.ratio for trial in trials)
        fair = [t for t in trials if t.result.fault or 2 * t.result.worst.ratio >= worst]
        if self._calibration.quantised and samples and not any(t.result.fault for t in fair):
            fair = samples  # They judge INT8.
        return [max(fair, key=worth).calibration_batch]

    def _harms(self, probe: list[CalibrationBatch], blocks: int) -> np.ndarray:
        groups = _MOST_GROUPS
        if not self._calibration.quantised:
            groups = min(groups, 2 * self._calibration.space.affordable_rows)
        harms, size = np.zeros(blocks), (blocks - 1) // groups + 1
        for first in range(0, blocks, size):
            self._beat(f"searching: measured {first} of {blocks} blocks")
            trials = self._trials(probe, {*range(first, first + size)})
            harms[first : first + size] = np.mean([_error(trial.result) for trial in trials])
        return harms


def _error(result: Result) -> float:
    """As a share of the output's size, at the worst output."""
    sums = [Sums([deviation.sums]) for deviation in result.deviations if deviation.sums]
    errors = (own.error / own.size for own in sums if own.size)
    return max(errors, default=0.0) if result.worst.measured else 1.0
