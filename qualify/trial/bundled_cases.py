"""Chooses the cases that go to the device, within a modest size."""

from collections import Counter

from qualify.cases.batches import Batch
from qualify.device.rules import Expectation
from qualify.device.saved_cases import pack
from qualify.trial.context import Sink

# Each kind has its own allowance, so that one that runs late is not crowded out.
MEGABYTES = {"boundaries": 24, "samples": 8, "regressions": 12, "failures": 6}
_NOT_BUNDLED = ("sweep", "diagnosis")


class BundledCases:
    def __init__(self, send: Sink) -> None:
        self._send = send
        self._bytes: Counter[str] = Counter()
        self._kept: set[str] = set()

    def offer(self, name: str, group: str, batch: Batch, expectation: Expectation) -> None:
        if group in _NOT_BUNDLED or name in self._kept:
            return
        kind = group if group in MEGABYTES else "boundaries"
        room = MEGABYTES[kind] * 1e6 - self._bytes[kind]
        blob = pack(batch.inputs, expectation) if room > 0 else b""
        # The first of a kind always goes, so that the replay has something to run.
        if blob and (len(blob) <= room or not self._bytes[kind]):
            self._kept.add(name)
            self._bytes[kind] += len(blob)
            record = {"file": f"cases/{group}-{name}.npz", "group": group, "shape": batch.shape}
            self._send("case", record, blob)
        else:
            self._send(
                "caveat", f"Some {kind} are left out of the replay, to keep the bundle small."
            )
