"""Chooses the cases that go to the device, within a modest size."""

import math
from collections import Counter

from qualify.evidence import Caveat
from qualify.portable.arrays import Arrays
from qualify.portable.judge.rule import Expectation, Rule
from qualify.portable.replay.plan import SavedCase
from qualify.portable.replay.saved_cases import pack

# Each kind has its own allowance, so that one that runs late is not crowded out.
MEGABYTES = {"boundaries": 18, "regimes": 6, "samples": 8, "regressions": 12, "failures": 6}
# The replay times the smallest and the largest.
_CORNERS = ("few-short", "many-short", "many-long", "device-only")


class BundledCases:
    def __init__(self) -> None:
        self._bytes: Counter[str] = Counter()
        self._kept: set[str] = set()

    def wants(self, name: str, group: str) -> bool:
        return group != "sweep" and name not in self._kept

    def take(
        self,
        name: str,
        case: SavedCase,
        inputs: Arrays,
        expected: Expectation,
        rules: dict[str, Rule],
    ) -> tuple[SavedCase | Caveat, bytes]:
        """The case and its file, or a caveat if there is no room."""
        group = case.group
        kind = group if group in MEGABYTES else "boundaries"
        room = math.inf if group in _CORNERS else MEGABYTES[kind] * 1e6 - self._bytes[kind]
        blob = pack(inputs, expected, rules) if room > 0 else b""
        # The first of a kind always goes, so that the replay has something to run.
        if not blob or (len(blob) > room and self._bytes[kind]):
            return Caveat(
                "cases-left-out",
                f"Some {kind} are left out of the replay, to keep the bundle small.",
            ), b""
        self._kept.add(name)
        self._bytes[kind] += len(blob)
        return case, blob
