"""JUnit XML within junit-10.xsd, ending in the `signoff` case."""

from __future__ import annotations

import re
from dataclasses import dataclass
from xml.etree import ElementTree

_ILLEGAL = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff\u202a-\u202e\u2066-\u2069]"
)


@dataclass
class Check:
    classname: str
    name: str
    outcome: str = "passed"  # Or "failure", "error", "skipped".
    message: str = ""
    seconds: float = 0.0
    type: str = ""


def printable(text: str) -> str:
    """Spell out control characters, which XML forbids or which would reorder nearby text."""
    return _ILLEGAL.sub(lambda match: f"\\u{ord(match.group()):04x}", text)


@dataclass
class Suite:
    """The checks of one machine, with their verdict."""

    name: str
    results: list[Check]
    verdict: str
    reasons: list[str]
    caveats: list[str]
    seal: str = ""


def render(*suites: Suite) -> bytes:
    root = ElementTree.Element("testsuites")
    for suite in suites:
        _add_suite(root, suite)
    return ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)


def _add_suite(root: ElementTree.Element, source: Suite) -> None:
    name, verdict = printable(source.name), source.verdict
    outcome = "passed" if verdict == "qualified" else "failure"
    summary = "\n".join([f"{name}: {verdict}", *source.reasons])
    results = [*source.results, Check(name, "signoff", outcome, summary)]
    suite = ElementTree.SubElement(root, "testsuite", name=name, tests=str(len(results)))
    for attribute, counted in (
        ("failures", "failure"),
        ("errors", "error"),
        ("skipped", "skipped"),
    ):
        suite.set(attribute, str(sum(result.outcome == counted for result in results)))
    suite.set("time", f"{sum(result.seconds for result in results):.3f}")
    properties = ElementTree.SubElement(suite, "properties")
    ElementTree.SubElement(properties, "property", name="verdict", value=verdict)
    if source.seal:
        ElementTree.SubElement(properties, "property", name="seal", value=source.seal)
    for result in results:
        case = ElementTree.SubElement(suite, "testcase", time=f"{result.seconds:.3f}")
        case.set("classname", printable(result.classname))
        case.set("name", printable(result.name))
        if result.outcome != "passed":
            # Some readers show only the message, others only the body.
            text = printable(result.message)
            kind = {"type": result.type} if result.type else {}
            ElementTree.SubElement(case, result.outcome, kind, message=text).text = text
    notes = [summary, *(f"caveat: {caveat}" for caveat in source.caveats)]
    ElementTree.SubElement(case, "system-out").text = printable("\n".join(notes))
