"""A Jetson's rejection of a file stands for its module, until such a device passes that file.

A device's clock may be unset, so a pass counts as later only if it knew of the rejection. Each new
sign-off of the file lists those that stand, so that they go wherever the bundle goes.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from qualify.portable.files import FORMAT, changed_files, hash_of
from qualify.portable.logs import giving_up
from qualify.portable.replay.history import id_of
from qualify.portable.replay.plan import ReplayPlan, SavedCase
from qualify.portable.replay.report import DeviceReport
from qualify.report.device_results import all_results, jetpack_problem
from qualify.report.ownership import signoff_in
from qualify.report.stored import Signoff, StoredRejection

_PROCESSOR_FILES = (".json", ".txt", ".model", ".jinja")
_REPLAY_IT = "Replay it on such a device: over ssh, or from a copy of this whole folder."
_SAME_MEMORY = 0.2  # Two modules' memories differ by a factor of 2 at least.
# With other values for these, an earlier case's inputs, outputs or limits may no longer hold.
_KEYS_OF_THE_SIGNOFF = ("axes", "precision", "engine")
_KEYS_OF_THE_ENTRY = ("task", "options", "names", "tolerance")


class Rejections:
    """What some bundles know of Jetsons' verdicts on the network that `host_signoff` signs."""

    def __init__(self, host_signoff: Signoff, bundles: Sequence[Path]) -> None:
        self._host_signoff, self._bundles = host_signoff, bundles
        reports = (result.report for bundle in bundles for result in all_results(bundle))
        self._reports = list(filter(self._counts, reports))

    def _counts(self, report: DeviceReport) -> bool:
        """Whether it judged this network, on a Jetson with the target's JetPack and provider."""
        provider = (self._host_signoff.get("target") or {}).get("provider")
        return (
            bool(report["machine"].get("jetson"))
            and provider in (None, report["provider"])
            and not jetpack_problem(self._host_signoff, report)
            and _network(report["files"]) == _network(self._host_signoff["files"])
        )

    def standing(self) -> list[StoredRejection]:
        """The rejections that no pass has lifted."""
        found = list(self._host_signoff.get("rejections", ()))
        for signoff in map(signoff_in, self._bundles):
            if _network(signoff.get("files", {})) == _network(self._host_signoff["files"]):
                found += signoff.get("rejections", ())
        rejecting = [report for report in self._reports if report["verdict"] == "rejected"]
        found += map(as_stored, reversed(rejecting))
        by_id = {rejection["id"]: rejection for rejection in found}
        return [rejection for rejection in by_id.values() if not self.is_lifted(rejection)]

    def is_lifted(self, rejection: StoredRejection) -> bool:
        """Whether a device of the same module passed the file while it knew of this rejection."""
        reports = [report for report in self._reports if _is_on_its_module(report, rejection)]
        for at, report in enumerate(reports):
            # The results of the last release do not say what they knew, but they lie in order.
            known = report["retried"] if "retried" in report else map(id_of, reports[at + 1 :])
            if report["verdict"] == "qualified" and rejection["id"] in known:
                return True
        return False

    def failed_cases(self) -> Iterator[tuple[SavedCase, Path]]:
        """The cases that a Jetson has failed, each with its file.

        They join the new bundle. Otherwise another seed could draw one without them, and pass.
        """
        tests = (test for report in self._reports for test in report["tests"])
        names = {test.get("name") for test in tests if test.get("outcome") == "failure"}
        if not names:
            return
        for bundle in self._bundles:
            before: Any = signoff_in(bundle)
            with giving_up(f"reading the cases of {bundle}", KeyError, TypeError):
                if before["format"] != FORMAT or _terms(before) != _terms(self._host_signoff):
                    continue
                for case in ReplayPlan.read(before["replay"]).cases:
                    has_failed = f"case[{Path(case.file).stem}]" in names
                    listed = {case.file: before["files"][case.file]}
                    if has_failed and not changed_files(bundle, listed):
                        yield replace(case, sample=False, rows=[], new_inputs=0), bundle / case.file


def _network(hashes: dict[str, str]) -> list[str]:
    """What tells one exported network from another: the hashes of its graphs and weights."""
    names = (name for name in hashes if name.startswith("model/"))
    return sorted(hashes[name] for name in names if not name.endswith(_PROCESSOR_FILES))


def _terms(signoff: Any) -> str:
    """A hash of all that a saved case rests on."""
    written = [signoff["entry"].get(key) for key in _KEYS_OF_THE_ENTRY]
    settled = [signoff.get(key) for key in _KEYS_OF_THE_SIGNOFF]
    weights = signoff["checkpoint"]["content_hash"]
    return hash_of([_network(signoff["files"]), weights, written, settled])


def as_stored(report: DeviceReport) -> StoredRejection:
    """A rejecting replay's report, as a sign-off lists it."""
    machine = report["machine"]
    return {
        "id": id_of(report),
        "module": machine.get("module"),
        "module_name": machine.get("module_name"),
        "memory_mb": machine.get("memory_mb", 0),
        "date": report.get("date", ""),
        "reason": "".join(report.get("reasons", [])[:1]),
    }


def _is_on_its_module(report: DeviceReport, rejection: StoredRejection) -> bool:
    """Whether a replay ran on the kind of Jetson that made the rejection, as far as is known."""
    machine, memory = report["machine"], rejection["memory_mb"]
    if rejection["module_name"]:
        return machine.get("module_name") == rejection["module_name"]
    if memory and not math.isclose(memory, machine.get("memory_mb", 0), rel_tol=_SAME_MEMORY):
        return False
    return rejection["module"] in (None, machine.get("module"))


def describe(rejection: StoredRejection, fix: str = _REPLAY_IT) -> str:
    where = rejection["module_name"] or rejection["module"] or "a Jetson"
    when = f" on {rejection['date'][:10]}" if rejection["date"] else ""
    why = f" ({rejection['reason']})" if rejection["reason"] else ""
    return f"{where} rejected this file{when}{why}. {fix}"
