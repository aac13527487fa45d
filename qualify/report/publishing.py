"""Writes reports/<model>/ so that, wherever a run stops, it claims nothing unearned."""

import hashlib
import os
import shutil
from pathlib import Path

from qualify.evidence import FileUnderTest, TestOutcome
from qualify.portable import junit
from qualify.portable.files import write_atomic, write_json
from qualify.portable.judge.verdict import Verdict
from qualify.portable.logs import giving_up
from qualify.portable.replay.plan import SavedCase
from qualify.portable.seal import seal
from qualify.report import page, terminal
from qualify.report.bundle import write_bundle
from qualify.report.earlier import bring_back_device, bundles_beside, prune, set_aside
from qualify.report.ledger import Ledger
from qualify.report.ownership import STAGING, holds_own_input, is_foreign_index
from qualify.report.rejections import Rejections
from qualify.report.signoff import build
from qualify.report.stored import Signoff
from qualify.report.verdict import verdict_on

# The files that state a verdict.
_CLAIMS = ("signoff.json", "junit.xml", "report.html")


def begin(ledger: Ledger, why: str = "the run did not finish") -> None:
    """Move the last bundle aside for an `incomplete` one, which stands if the run is killed."""
    folder = ledger.folder
    try:
        if not is_foreign_index(folder.parent):
            (folder.parent / "index.html").unlink(missing_ok=True)
        for partial in folder.glob(STAGING):
            shutil.rmtree(partial, ignore_errors=True)
        ledger.staging.mkdir(parents=True, exist_ok=True)  # It marks the folder as qualify's.
        ledger.aside = set_aside(folder, holds_own_input(ledger.entry, folder))
        ledger.cleared = True
        ledger.meanwhile(prune, folder)
    except OSError as error:
        ledger.note_write_error(error)
        for name in _CLAIMS:  # A new name needs no free space, so it works on a full disk.
            with giving_up(f"withdrawing {name}", OSError):
                (folder / name).rename(folder / f"withdrawn-{os.getpid()}-{name}")
    try:
        _write_claims(ledger, build(ledger, Verdict("incomplete", [why])))
        with giving_up("removing the staging folder", OSError):
            ledger.staging.rmdir()
    except OSError as error:
        ledger.note_write_error(error)


def publish(ledger: Ledger) -> Signoff:
    """Judge the evidence and write the bundle. If it cannot be written, it does not qualify."""
    files: dict[str, str] = {}
    ledger.wait()
    try:
        _add_cases_that_a_device_failed(ledger)
        files = write_bundle(ledger) if ledger.cleared else {}
        signoff = build(ledger, verdict_on(ledger.evidence))
        signoff["files"] = dict(files)
        if rejections := Rejections(signoff, bundles_beside(ledger.folder)).standing():
            signoff["rejections"] = rejections
        _write_claims(ledger, signoff)
        ledger.device_kept |= bring_back_device(ledger.folder, signoff)
        page.write_report(ledger.folder, signoff)
    except (OSError, MemoryError) as error:
        ledger.note_write_error(error)
        signoff = build(ledger, verdict_on(ledger.evidence))
        signoff["files"] = files
        shutil.rmtree(ledger.staging, ignore_errors=True)
        with giving_up("writing an incomplete sign-off", OSError):
            if ledger.cleared:  # Then they are this run's own.
                for name in _CLAIMS:
                    (ledger.folder / name).unlink(missing_ok=True)
            ledger.staging.mkdir(exist_ok=True)
            _write_claims(ledger, signoff)
    if (ledger.folder / "signoff.json").exists():
        shutil.rmtree(ledger.staging, ignore_errors=True)
    return signoff


def _add_cases_that_a_device_failed(ledger: Ledger) -> None:
    """Add the cases on which a Jetson rejected this file, from the earlier bundles."""
    file, saved = ledger.evidence.last(FileUnderTest), ledger.evidence.all(SavedCase)
    earlier = bundles_beside(ledger.folder)
    if not (file and saved and any((bundle / "device").exists() for bundle in earlier)):
        return
    draft = build(ledger, Verdict("incomplete", []))
    draft["files"] = {f"model/{name}": digest for name, digest in file.hashes.items()}
    names = {case.file for case in saved}
    for case, source in Rejections(draft, earlier).failed_cases():
        if case.file not in names:
            names.add(case.file)
            ledger.add(case, source.read_bytes())


def publish_device_checks(ledger: Ledger, signoff: Signoff, suites: list[junit.Suite]) -> None:
    """Add each device's checks to the model's JUnit, and draw its page again."""
    ledger.device_suites = suites
    _write_claims(ledger, signoff)
    page.write_report(ledger.folder, signoff)


def _as_check(test: TestOutcome) -> junit.Check:
    """A test as JUnit lists it."""
    path, bracket, parameters = test.id.partition("[")
    *scopes, name = path.replace(".py::", "::").split("::")
    where = ".".join(scopes).replace("/", "."), name + bracket + parameters
    if test.outcome == "not-applicable":
        message = f"not applicable: {test.message}"
        return junit.Check(*where, "skipped", message, test.seconds, test.outcome)
    outcome = "error" if test.outcome == "unfinished" else test.outcome
    return junit.Check(*where, outcome, test.message or "the test did not finish", test.seconds)


def _write_claims(ledger: Ledger, signoff: Signoff) -> None:
    """Write junit.xml, and then signoff.json with that file's hash."""
    results = [_as_check(test) for test in ledger.evidence.tests if test.started]
    verdict, reasons, caveats = signoff["verdict"], signoff["reasons"], signoff["caveats"]
    of_host = junit.Suite(ledger.entry.name, results, verdict, reasons, caveats, seal(signoff))
    xml = junit.render(of_host, *ledger.device_suites)
    signoff["files"]["junit.xml"] = hashlib.sha256(xml).hexdigest()
    write_atomic(ledger.folder / "junit.xml", xml)
    write_json(ledger.folder / "signoff.json", signoff)


def publish_overview(reports: Path, signoffs: list[Signoff]) -> None:
    """The index, and the job's page under GitHub Actions. Neither bears on a verdict."""
    with giving_up("drawing index.html", OSError, MemoryError):
        if not is_foreign_index(reports):
            page.write_index(reports)
    if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        with (
            giving_up("the job's summary", OSError),
            open(summary, "a", encoding="utf-8") as stream,
        ):
            stream.write(terminal.markdown(signoffs))
