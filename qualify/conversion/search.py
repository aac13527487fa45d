"""Finds the fewest blocks of nodes to keep in high precision, so that the rest can be converted.

A trial runs one calibration batch with some blocks switched to low precision. The trials of one
setting give a share of the error budget, and the setting passes if that is at most 1.

If converting every block passes, nothing is kept. Otherwise the search measures the harm of each
block, which is the outputs' error when it alone is converted. It ranks the blocks by their harm for
the work that they do, and then looks for how many from the top of that ranking must be kept.
"""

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

_MOST_ESTIMATES = 6  # Of how many blocks to keep. After these, the search bisects what is left.
_MOST_MEASUREMENTS = 128  # With more blocks than this, neighbours are measured together.
_LEAST_PROBE_TOKENS = 100  # A smaller batch is taken to cost as much as one of this size.
_AIMED_SHARE = 0.92  # An estimate aims a little under the whole budget, so that it likely passes.
_NEAR_ENOUGH_SHARE = 0.8  # A passing setting that uses more of the budget ends the search.
_CASTS_PER_BLOCK = 20  # The casts around a kept block are taken to cost 1/20 of an average block.


@dataclass
class Block:
    """Nodes that are converted, or kept in high precision, together."""

    name: str
    cost: int  # What keeping it costs: its multiply-adds, or the size of its table.


class Search:
    """Runs trials on one session of a graph whose blocks can be switched to low precision."""

    def __init__(self, mixed: MixedGraph, calibration: Calibration, run: Run) -> None:
        self._mixed = mixed
        self._calibration = calibration
        self._runner = open_copy(mixed.model, run.threads)
        self._report_progress = run.heartbeat()

    def blocks_to_keep(self, blocks: Sequence[Block]) -> dict[str, str]:
        """Return the name of each block to keep in high precision, with the reason.

        `blocks` are in the order of the graph's switches. At least one is always converted.
        """
        batches = self._calibration.natural
        every_block = set(range(len(blocks)))
        has_a_choice = len(blocks) > 1
        trials = self._trials(batches if has_a_choice else [], every_block)
        share = budget_share(self._calibration, trials)
        if share <= 1:
            return {}

        harms = self._harms(self._probe_batch(trials), len(blocks))
        cost_of_casts = sum(block.cost for block in blocks) / len(blocks) / _CASTS_PER_BLOCK + 1

        def gain_for_cost(index: int) -> float:
            # Independent errors add up as squares, so that is what keeping a block removes.
            return harms[index] ** 2 / (blocks[index].cost + cost_of_casts)

        ranking = sorted(every_block, key=lambda index: -gain_for_cost(index))
        kept_count = self._how_many_to_keep(batches, ranking, harms, share)
        return {
            blocks[index].name: f"alone it moves the outputs by {harms[index]:.2%}"
            for index in sorted(ranking[:kept_count])
        }

    def _how_many_to_keep(
        self, batches: list[CalibrationBatch], ranking: list[int], harms: np.ndarray, share: float
    ) -> int:
        """Return how many blocks from the top of `ranking` must be kept for the rest to pass.

        `share` is the share of the error budget that is used when none is kept. If no count that is
        tried passes, the answer is all blocks but one.
        """
        # At index n, the error that is expected when the first n blocks are kept.
        squared_harms = np.square(harms[ranking])
        expected_error = np.sqrt(np.cumsum(squared_harms[::-1])[::-1])

        count = 0  # The count that was tried last, which gave `share`.
        most_failing = 0
        least_passing = len(ranking) - 1
        estimates = 0
        while least_passing - most_failing > 1 and not _NEAR_ENOUGH_SHARE < share <= 1:
            if estimates < _MOST_ESTIMATES and 0 < share < math.inf and expected_error[count]:
                # The share is about in proportion to the error, so aim straight at the answer.
                estimates += 1
                affordable_error = _AIMED_SHARE * expected_error[count] / share
                count = int(np.count_nonzero(expected_error > affordable_error))
            else:
                count = (most_failing + least_passing) // 2
            count = min(max(count, most_failing + 1), least_passing - 1)
            self._report_progress(f"searching: holding back {count} of {len(ranking)} blocks")
            share = budget_share(self._calibration, self._trials(batches, set(ranking[count:])))
            if share <= 1:
                least_passing = count
            else:
                most_failing = count
        return least_passing

    def _trials(self, batches: list[CalibrationBatch], converted: set[int]) -> list[TrialResult]:
        """Run each batch with the blocks whose indices are in `converted` in low precision."""
        switches = self._mixed.feed(converted)
        return [self._calibration.trial(self._runner, batch, switches) for batch in batches]

    def _probe_batch(self, trials: list[TrialResult]) -> CalibrationBatch:
        """Return the one batch on which to measure every block's harm.

        Among the batches that matter most, it is the one that shows most error for its size.
        """
        tokens_in = self._calibration.space.tokens

        def error_per_token(trial: TrialResult) -> float:
            tokens = tokens_in(trial.calibration_batch.batch.shape)
            return _relative_error(trial.result) / max(tokens, _LEAST_PROBE_TOKENS)

        # A batch matters if it has a fault, or if its error is at least half of the worst.
        worst_ratio = max(trial.result.worst.ratio for trial in trials)
        candidates = [
            trial
            for trial in trials
            if trial.result.fault or 2 * trial.result.worst.ratio >= worst_ratio
        ]
        samples = [trial for trial in trials if trial.result.sample]
        any_fault = any(trial.result.fault for trial in candidates)
        if self._calibration.quantised and samples and not any_fault:
            candidates = samples  # An INT8 file is judged on the real samples.
        return max(candidates, key=error_per_token).calibration_batch

    def _harms(self, probe: CalibrationBatch, block_count: int) -> np.ndarray:
        """Return, for each block, the outputs' relative error when it alone is converted.

        Where there are too many blocks, neighbours are converted together and get the same harm.
        """
        measurements = _MOST_MEASUREMENTS
        if not self._calibration.quantised:
            measurements = min(measurements, 2 * self._calibration.space.affordable_rows)
        harms = np.zeros(block_count)
        together = (block_count - 1) // measurements + 1
        for first in range(0, block_count, together):
            self._report_progress(f"searching: measured {first} of {block_count} blocks")
            (trial,) = self._trials([probe], set(range(first, first + together)))
            harms[first : first + together] = _relative_error(trial.result)
        return harms


def _relative_error(result: Result) -> float:
    """Return the worst output's error as a share of its size, or 1 if none could be measured."""
    output_sums = [Sums([deviation.sums]) for deviation in result.deviations if deviation.sums]
    if not result.worst.measured:
        return 1.0
    return max((sums.error / sums.size for sums in output_sums if sums.size), default=0.0)
