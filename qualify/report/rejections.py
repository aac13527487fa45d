"""A Jetson's rejection of a file stands for its module, until such a device passes that file.

Each new sign-off of the file lists the rejections that stand, so they go wherever the bundle goes.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from qualify.portable.files import FORMAT, changed_files, hash_of
from qualify.portable.replay.plan import ReplayPlan, SavedCase
from qualify.portable.replay.report import DeviceReport
from qualify.report.device_results import DeviceResult, all_results
from qualify.report.ownership import signoff_in
from qualify.report.stored import Signoff, StoredRejection

_PROCESSOR_FILES = (".json", ".txt", ".model", ".jinja")
# With other values for these, an earlier case's inputs, outputs or limits may no longer hold.
_SETTINGS = ("axes", "precision", "engine")
_KEYS_OF_A_CASE = ("task", "options", "names", "tolerance")


def _network(hashes: dict[str, str]) -> list[str]:
    """What tells one exported network from another: the hashes of its graphs and weights."""
    names = (name for name in hashes if name.startswith("model/"))
    return sorted(hashes[name] for name in names if not name.endswith(_PROCESSOR_FILES))


def _rulings(bundle: Path, host: Signoff) -> list[DeviceResult]:
    """The replays in `bundle` that judged `host`'s network, on a Jetson with its provider."""
    provider = (host.get("target") or {}).get("provider")
    return [
        result
        for result in all_results(bundle)
        if result.report["verdict"] != "incomplete"
        and result.report["machine"].get("jetson")
        and provider in (None, result.report["provider"])
        and _network(result.report["files"]) == _network(host["files"])
    ]


def _as_stored(report: DeviceReport) -> StoredRejection:
    machine = report["machine"]
    return {
        "id": hash_of(report)[:16],
        "module": machine.get("module"),
        "module_name": machine.get("module_name"),
        "date": report.get("date", ""),
        "reason": "".join(report.get("reasons", [])[:1]),
    }


def _is_on_its_module(result: DeviceResult, rejection: StoredRejection) -> bool:
    if rejection["module_name"]:
        return result.module == rejection["module_name"]
    return rejection["module"] in (None, result.report["machine"].get("module"))


def standing_rejections(
    bundle: Path, host: Signoff, inherited: Sequence[StoredRejection]
) -> list[StoredRejection]:
    """Those of `inherited`, and of the replays in `bundle`, that no later pass there has lifted."""
    rulings = _rulings(bundle, host)
    standing = {rejection["id"]: rejection for rejection in inherited}
    for result in reversed(rulings):
        if result.report["verdict"] == "rejected":
            rejection = _as_stored(result.report)
            standing[rejection["id"]] = rejection
    return [own for own in standing.values() if not _is_lifted(own, rulings)]


def _is_lifted(rejection: StoredRejection, rulings: list[DeviceResult]) -> bool:
    """A device's clock may be unset, so "later" goes by the order of results and what they knew."""
    own = [result.report for result in rulings if _is_on_its_module(result, rejection)]
    if not own or own[0]["verdict"] != "qualified":
        return False
    known_to_the_pass = [*own[0].get("retried", ()), *(_as_stored(r)["id"] for r in own[1:])]
    return rejection["id"] in known_to_the_pass


def inherited_rejections(earlier: Sequence[Path], host: Signoff) -> list[StoredRejection]:
    """Those that stand against `host`'s network after the earlier bundles, given oldest first."""
    standing: list[StoredRejection] = []
    for bundle in earlier:
        before = signoff_in(bundle)
        if _network(before.get("files", {})) == _network(host["files"]):
            standing += before.get("rejections", ())
        standing = standing_rejections(bundle, host, standing)
    return standing


def failed_cases(earlier: Sequence[Path], host: Signoff) -> Iterator[tuple[SavedCase, Path]]:
    """The cases on which a Jetson has rejected `host`'s network, each with its file.

    They join the new bundle. Otherwise another seed could draw a bundle without them, and pass.
    """
    names = {
        test.get("name")
        for bundle in earlier
        for result in _rulings(bundle, host)
        for test in result.report["tests"]
        if test.get("outcome") == "failure"
    }
    for bundle in earlier if names else ():
        before: Any = signoff_in(bundle)
        with contextlib.suppress(KeyError, TypeError):  # It is not whole, so it has no cases.
            if before["format"] != FORMAT or _terms(before) != _terms(host):
                continue
            for case in ReplayPlan.read(before["replay"]).cases:
                has_failed = f"case[{Path(case.file).stem}]" in names
                if has_failed and not changed_files(
                    bundle, {case.file: before["files"][case.file]}
                ):
                    yield replace(case, sample=False, rows=[], new_inputs=0), bundle / case.file


def _terms(signoff: Any) -> str:
    written = [signoff["entry"].get(key) for key in _KEYS_OF_A_CASE]
    weights = signoff["checkpoint"]["content_hash"]
    return hash_of([_network(signoff["files"]), weights, written, *map(signoff.get, _SETTINGS)])


def describe(rejection: StoredRejection) -> str:
    where = rejection["module_name"] or rejection["module"] or "a Jetson"
    when = f" on {rejection['date'][:10]}" if rejection["date"] else ""
    why = f": {rejection['reason']}" if rejection["reason"] else ""
    return f"{where} rejected this file{when}, and has not passed it since{why}"
