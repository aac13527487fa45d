"""Ties a bundle's signoff.json to its junit.xml, so that neither can be edited alone.

signoff.json lists the hash of junit.xml. In return, junit.xml holds the *seal*: a short hash of
each top-level key of signoff.json. An edit to either file then shows in the other.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from .files import hash_of, sha256
from .judge.verdict import decide, unmet_by_test
from .junit import printable

_HASH_DIGITS = 16


def seal(signoff: Any) -> str:
    """Return "key:hash" for each key of the sign-off, so that a changed key can be named."""
    # junit.xml holds the seal, so the seal cannot cover that file's hash.
    files = {name: digest for name, digest in signoff["files"].items() if name != "junit.xml"}
    sealed = {**signoff, "files": files}
    return " ".join(f"{key}:{hash_of(value)[:_HASH_DIGITS]}" for key, value in sealed.items())


def disagreements(folder: Path, signoff: Any) -> list[str]:
    """Return a sentence on how the sign-off differs from junit.xml, or nothing if they agree."""
    path = folder / "junit.xml"
    listed_hash = signoff["files"].get("junit.xml")
    if not (listed_hash and path.is_file() and sha256(path) == listed_hash):
        return ["junit.xml is not the one that the sign-off lists"]
    try:
        host_suite, *_device_suites = ElementTree.parse(path).getroot()
    except (ElementTree.ParseError, ValueError):
        return ["junit.xml is not a report of qualify's"]
    verdict = _verdict_of(host_suite)
    if verdict != signoff["verdict"]:
        shown = f"{len(host_suite.findall('testcase/failure'))} failures, and makes it {verdict}"
        return [f"signoff.json says {signoff['verdict']}, but junit.xml has {shown}"]
    stored_seal = host_suite.find("properties/property[@name='seal']")
    if stored_seal is None:
        changed_keys = _changed_keys_without_a_seal(host_suite, signoff)
    else:
        unmatched = set(stored_seal.get("value", "").split()) - set(seal(signoff).split())
        changed_keys = sorted(key_and_hash.rpartition(":")[0] for key_and_hash in unmatched)
    if changed_keys:
        return [f"signoff.json was changed after the run: {', '.join(changed_keys)}"]
    return []


def _verdict_of(suite: ElementTree.Element) -> str:
    """Return the verdict that a JUnit suite's outcomes imply.

    Its last test case, `signoff`, holds the failures that no single test shows.
    """
    *tests, last = suite.findall("testcase") or [suite]
    outcomes = []
    for test in tests:
        outcomes += [child.tag for child in test if child.get("type") != "not-applicable"]
    if last.get("name") == "signoff" and last.find("failure") is not None:
        first_line = last.findtext("failure", "").partition("\n")[0]
        outcomes.append("failure" if first_line.endswith("rejected") else "error")
    if not tests:
        outcomes.append("error")
    not_passed = {"failure", "error", "skipped"}.intersection(outcomes)
    return decide(unmet_by_test(outcome, outcome) for outcome in not_passed).name


def _changed_keys_without_a_seal(suite: ElementTree.Element, signoff: Any) -> list[str]:
    """Return the sign-off's keys that were edited, in a bundle too old to have a seal.

    Such a bundle states a few facts in two places, and only those can be checked.
    """
    replay = signoff.get("replay") or {}
    notes = suite.findtext("testcase[@name='signoff']/system-out", "")
    caveats_in_junit = notes.partition("\ncaveat: ")[2]
    case_files = {name for name in signoff["files"] if name.startswith("cases/")}
    profile_maxima = {
        size for bounds in replay.get("profile", {}).values() for size in bounds["max"]
    }
    axis_maxima = {high for low, high in signoff.get("axes", {}).values() if low < high}
    is_consistent = {
        "model": suite.get("name") == signoff.get("model"),
        "caveats": caveats_in_junit == printable("\ncaveat: ".join(signoff["caveats"])),
        "replay": case_files == {case["file"] for case in replay.get("cases", ())},
        "axes": axis_maxima <= profile_maxima or not profile_maxima,
    }
    return [key for key, consistent in is_consistent.items() if not consistent]
