"""Chooses the cases that are saved for the device's replay, and keeps the bundle small."""

import math
from collections import Counter

from qualify.portable.arrays import Arrays
from qualify.portable.judge.constants import WANTED_INPUTS
from qualify.portable.judge.result import DRAWN
from qualify.portable.judge.rule import Expectation, Rule
from qualify.portable.replay.plan import SavedCase
from qualify.portable.replay.saved_cases import pack

# Each category of case has its own room, so that one that runs late is not crowded out.
_MEGABYTES = {
    "boundaries": 18,
    "regimes": 6,
    "samples": 8,
    "regressions": 12,
    "failures": 6,
    DRAWN: 40,
}
_MOST_DRAWN_INPUTS = WANTED_INPUTS // 3
# These groups always go, since the replay times the smallest and the largest shape.
_CORNERS = ("few-short", "many-short", "many-long", "device-only")


def category_of(group: str) -> str:
    """Return the category whose room in the bundle a group of cases uses."""
    return group if group in _MEGABYTES else "boundaries"


class BundledCases:
    """Keeps count of the cases that one model's bundle holds, and of the room that is left."""

    def __init__(self) -> None:
        self._bytes_by_category: Counter[str] = Counter()
        self._kept_ids: set[str] = set()
        self._drawn_inputs = 0
        self._has_room_for_drawn = True

    def wants(self, id_of_case: str, group: str) -> bool:
        """Whether it is worth preparing this case for `take`."""
        if group == DRAWN and not self._has_room_for_drawn:
            return False
        return group != "sweep" and id_of_case not in self._kept_ids

    def take(
        self,
        id_of_case: str,
        case: SavedCase,
        inputs: Arrays,
        expected: Expectation,
        rules: dict[str, Rule],
    ) -> bytes:
        """Count the case in, and return its file's bytes. They are empty if there is no room."""
        category = category_of(case.group)
        used = self._bytes_by_category[category]
        room = math.inf if case.group in _CORNERS else _MEGABYTES[category] * 1e6 - used
        blob = pack(inputs, expected, rules) if room > 0 else b""
        # The first of a category always goes, so that the replay has something to run.
        if len(blob) > room and used:
            blob = b""
        if blob:
            self._kept_ids.add(id_of_case)
            self._bytes_by_category[category] += len(blob)
        if category == DRAWN:
            self._drawn_inputs += case.new_inputs
            self._has_room_for_drawn = bool(blob) and self._drawn_inputs < _MOST_DRAWN_INPUTS
        return blob
