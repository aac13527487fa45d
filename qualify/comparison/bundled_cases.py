"""Chooses the cases that go to the device, within a modest size."""

import math
from collections import Counter

from qualify.portable.arrays import Arrays
from qualify.portable.judge.constants import WANTED_INPUTS
from qualify.portable.judge.result import DRAWN
from qualify.portable.judge.rule import Expectation, Rule
from qualify.portable.replay.plan import SavedCase
from qualify.portable.replay.saved_cases import pack

# Each kind has its own allowance, so that one that runs late is not crowded out.
MEGABYTES = {
    "boundaries": 18,
    "regimes": 6,
    "samples": 8,
    "regressions": 12,
    "failures": 6,
    DRAWN: 40,
}
_MOST_DRAWN_INPUTS = WANTED_INPUTS // 3
# The replay times the smallest and the largest.
_CORNERS = ("few-short", "many-short", "many-long", "device-only")


def kind_of_group(group: str) -> str:
    """The allowance that the cases of a group share."""
    return group if group in MEGABYTES else "boundaries"


class BundledCases:
    def __init__(self) -> None:
        self._bytes: Counter[str] = Counter()
        self._kept: set[str] = set()
        self._drawn_inputs = 0
        self._room_for_drawn = True

    def wants(self, name: str, group: str) -> bool:
        if group == DRAWN and not self._room_for_drawn:
            return False
        return group != "sweep" and name not in self._kept

    def take(
        self,
        name: str,
        case: SavedCase,
        inputs: Arrays,
        expected: Expectation,
        rules: dict[str, Rule],
    ) -> bytes:
        """The case's file, which is empty if there is no room for it."""
        kind = kind_of_group(case.group)
        room = math.inf if case.group in _CORNERS else MEGABYTES[kind] * 1e6 - self._bytes[kind]
        blob = pack(inputs, expected, rules) if room > 0 else b""
        # The first of a kind always goes, so that the replay has something to run.
        if len(blob) > room and self._bytes[kind]:
            blob = b""
        if blob:
            self._kept.add(name)
            self._bytes[kind] += len(blob)
        if kind == DRAWN:
            self._drawn_inputs += case.new_inputs
            self._room_for_drawn = bool(blob) and self._drawn_inputs < _MOST_DRAWN_INPUTS
        return blob
