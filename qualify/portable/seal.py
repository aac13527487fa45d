"""Ties signoff.json to junit.xml, whose hash it lists, so that neither can change alone."""

from __future__ import annotations

from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from .files import hash_of, sha256
from .judge.verdict import decide, of_test
from .junit import printable


def seal(signoff: Any) -> str:
    """A short hash of each key, which lets a change be named."""
    files = {name: digest for name, digest in signoff["files"].items() if name != "junit.xml"}
    return " ".join(f"{k}:{hash_of(v)[:16]}" for k, v in {**signoff, "files": files}.items())


def disagreements(folder: Path, signoff: Any) -> list[str]:
    """Where the sign-off says other than the hashed record of its tests."""
    path, listed = folder / "junit.xml", signoff["files"].get("junit.xml")
    if not (listed and path.is_file() and sha256(path) == listed):
        return ["junit.xml is not the one that the sign-off lists"]
    try:
        suite, *_of_devices = ElementTree.parse(path).getroot()
    except (ElementTree.ParseError, ValueError):
        return ["junit.xml is not a report of qualify's"]
    if (verdict := _verdict(suite)) != signoff["verdict"]:
        shown = f"{len(suite.findall('testcase/failure'))} failures, and makes it {verdict}"
        return [f"signoff.json says {signoff['verdict']}, but junit.xml has {shown}"]
    sealed = suite.find("properties/property[@name='seal']")
    if sealed is None:
        changed = _changed_without_a_seal(suite, signoff)
    else:
        parts = set(sealed.get("value", "").split()) - set(seal(signoff).split())
        changed = sorted(part.rpartition(":")[0] for part in parts)
    return [f"signoff.json was changed after the run: {', '.join(changed)}"] if changed else []


def _verdict(suite: ElementTree.Element) -> str:
    """From the tests' outcomes, and the last case, which holds what no single test shows."""
    *tests, last = suite.findall("testcase") or [suite]
    outcomes = [part.tag for test in tests for part in test if part.get("type") != "not-applicable"]
    if last.get("name") == "signoff" and last.find("failure") is not None:
        said = last.findtext("failure", "").partition("\n")[0]
        outcomes.append("failure" if said.endswith("rejected") else "error")
    unmet = {"failure", "error", "skipped"}.intersection(
        outcomes if tests else [*outcomes, "error"]
    )
    return decide(of_test(outcome, outcome) for outcome in unmet).name


def _changed_without_a_seal(suite: ElementTree.Element, signoff: Any) -> list[str]:
    """The first bundles have none, but they say some things twice."""
    replay = signoff.get("replay") or {}
    told = suite.findtext("testcase[@name='signoff']/system-out", "").partition("\ncaveat: ")[2]
    cases = {name for name in signoff["files"] if name.startswith("cases/")}
    ends = {size for bounds in replay.get("profile", {}).values() for size in bounds["max"]}
    ranged = {high for low, high in signoff.get("axes", {}).values() if low < high}
    holds = {
        "model": suite.get("name") == signoff.get("model"),
        "caveats": told == printable("\ncaveat: ".join(signoff["caveats"])),
        "replay": cases == {case["file"] for case in replay.get("cases", ())},
        "axes": ranged <= ends or not ends,
    }
    return [key for key, same in holds.items() if not same]
