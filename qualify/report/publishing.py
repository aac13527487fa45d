"""Writes reports/<model>/ so that, wherever a run stops, it claims nothing unearned."""

import contextlib
import hashlib
import os
from pathlib import Path

from qualify.evidence import TestOutcome
from qualify.portable import junit
from qualify.portable.files import ANSWERS, write_atomic, write_json
from qualify.portable.judge.verdict import Verdict
from qualify.portable.seal import seal
from qualify.report import page, terminal
from qualify.report.bundle import remove, write_bundle
from qualify.report.ledger import Ledger
from qualify.report.signoff import build
from qualify.report.stored import Signoff
from qualify.report.verdict import verdict_on

_CLAIMS = ("signoff.json", "junit.xml", "report.html", "device/signoff.json", "device/junit.xml")


def _withdraw(folder: Path) -> None:
    # Deleting needs no free space, so it works on a full disk.
    for name in _CLAIMS:
        remove(folder / name)
    remove(folder.parent / "index.html")


def begin(ledger: Ledger, why: str = "the run did not finish") -> None:
    """Replace the old results with `incomplete`, which stands if the run is killed."""
    try:
        _withdraw(ledger.folder)
        for name in ("cases", "replay.pyz", "device", ANSWERS):
            remove(ledger.folder / name)
        for partial in ledger.folder.glob(".partial-*"):
            remove(partial)
        _write_claims(ledger, build(ledger, Verdict("incomplete", [why])))
    except OSError as error:
        ledger.note_write_error(error)


def publish(ledger: Ledger) -> Signoff:
    try:
        _withdraw(ledger.folder)
        files = write_bundle(ledger)
        signoff = build(ledger, verdict_on(ledger.evidence))
        signoff["files"] = files
        _write_claims(ledger, signoff)
        page.write_report(ledger.folder, signoff)
    except (OSError, MemoryError) as error:
        ledger.note_write_error(error)
        signoff = build(ledger, verdict_on(ledger.evidence))
        with contextlib.suppress(OSError):
            _withdraw(ledger.folder)
            remove(ledger.staging)
            _write_claims(ledger, signoff)
    with contextlib.suppress(OSError):
        remove(ledger.staging)
    return signoff


def _as_check(test: TestOutcome) -> junit.Check:
    path, bracket, parameters = test.id.partition("[")
    *scopes, name = path.replace(".py::", "::").split("::")
    where = ".".join(scopes).replace("/", "."), name + bracket + parameters
    if test.outcome == "not-applicable":
        message = f"not applicable: {test.message}"
        return junit.Check(*where, "skipped", message, test.seconds, test.outcome)
    outcome = "error" if test.outcome == "unfinished" else test.outcome
    return junit.Check(*where, outcome, test.message or "the test did not finish", test.seconds)


def _write_claims(ledger: Ledger, signoff: Signoff) -> None:
    results = [_as_check(test) for test in ledger.evidence.tests if test.started]
    verdict, reasons, caveats = signoff["verdict"], signoff["reasons"], signoff["caveats"]
    xml = junit.render(ledger.entry.name, results, verdict, reasons, caveats, seal(signoff))
    signoff["files"]["junit.xml"] = hashlib.sha256(xml).hexdigest()
    write_atomic(ledger.folder / "junit.xml", xml)
    write_json(ledger.folder / "signoff.json", signoff)


def publish_overview(reports: Path, signoffs: list[Signoff]) -> None:
    """The index, and the job's page under GitHub Actions. Neither bears on a verdict."""
    with contextlib.suppress(OSError, MemoryError):
        page.write_index(reports)
    if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        with contextlib.suppress(OSError), open(summary, "a", encoding="utf-8") as stream:
            stream.write(terminal.markdown(signoffs))
