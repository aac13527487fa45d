"""Everything that one run learns about one model."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qualify.config.spec import Spec
from qualify.device.files import stays_inside, write_atomic, write_json

# A test's outcome only ever moves up this list.
_SEVERITY = ("unfinished", "passed", "skipped", "error", "failure")


def _rank(outcome: str, told_before: bool) -> tuple[int, bool]:
    return _SEVERITY.index(outcome), not told_before


@dataclass
class TestRecord:
    outcome: str = "unfinished"
    message: str = ""
    seconds: float = 0.0
    torn_down: bool = False
    told_before: bool = False  # An earlier test gave the same cause.


class Ledger:
    def __init__(self, spec: Spec, folder: Path, depth: str, seed: int) -> None:
        self.spec, self.folder, self.depth, self.seed = spec, folder, depth, seed
        self.staging = folder / f".partial-{os.getpid()}"
        self.tests: dict[str, TestRecord] = {}
        self.evidence: dict[str, Any] = {}
        self.caveats: dict[str, None] = {}
        self.runs: dict[str, dict[str, Any]] = {}
        self.cases: dict[str, dict[str, Any]] = {}
        self.target_checks: list[dict[str, Any]] = []
        self.hashes: dict[str, str] = {}
        self.sources: dict[str, Path] = {}
        self.problems: list[str] = []

    def note_test(
        self, test: str, outcome: str, message: str, seconds: float, told_before: bool
    ) -> None:
        record = self.tests.setdefault(test, TestRecord())
        record.seconds += seconds
        record.torn_down |= outcome == "teardown"
        so_far = _rank(record.outcome, record.told_before)
        if outcome in _SEVERITY and _rank(outcome, told_before) > so_far:
            record.outcome, record.message, record.told_before = outcome, message, told_before

    def receive(self, kind: str, data: Any, blob: bytes) -> None:
        try:
            getattr(self, f"_on_{kind}")(data, blob)
        except OSError as error:
            self.note_write_error(error)

    def note_write_error(self, error: OSError) -> None:
        self.problems.append(f"{self.folder} could not be written: {error.strerror or error}")

    def _staged(self, name: str) -> Path:
        if not stays_inside(name):
            raise OSError(f"{name!r} is not a path inside the bundle")
        (self.staging / name).parent.mkdir(parents=True, exist_ok=True)
        return self.staging / name

    def _on_evidence(self, data: dict[str, Any], blob: bytes) -> None:
        self.evidence |= data

    def _on_caveat(self, text: str, blob: bytes) -> None:
        self.caveats[text] = None

    def _on_target_check(self, data: dict[str, Any], blob: bytes) -> None:
        self.target_checks.append(data)

    def _on_run(self, data: dict[str, Any], blob: bytes) -> None:
        if self.runs.get(data["id"], {"group": "diagnosis"})["group"] == "diagnosis":
            self.runs[data["id"]] = data

    def _on_case(self, data: dict[str, Any], blob: bytes) -> None:
        self._staged(data["file"]).write_bytes(blob)
        self.cases[data["file"]] = data

    def _on_failed_case(self, saved: dict[str, Any], blob: bytes) -> None:
        # Outside the bundle, so that the printed command still works after the next run.
        path = self.folder.parent / "_failures" / Path(saved["name"]).name
        write_json(path.with_name(f"{path.name}.json"), saved["data"])
        if blob:
            write_atomic(path.with_name(f"{path.name}.npz"), blob)

    def _on_chunk(self, place: dict[str, Any], blob: bytes) -> None:
        with self._staged(f"model/{place['name']}").open("ab" if place["offset"] else "wb") as file:
            file.write(blob)

    def _on_files(self, data: dict[str, Any], blob: bytes) -> None:
        if self.hashes and self.hashes != data["hashes"]:
            self.problems.append("workers tested different copies of the file")
        if data["entry"] != repr(self.spec.table):
            self.problems.append(f"a worker's {self.spec.file.name} differs from this one")
        self.hashes = data["hashes"]
        sent = {name: self._staged(f"model/{name}") for name in self.hashes}
        self.sources = {name: Path(path) for name, path in data.get("sources", sent).items()}
