"""Writes test results as JUnit XML that keeps to the schema junit-10.xsd.

Each suite ends in one extra test case, `signoff`, which passes only if the verdict is `qualified`.
So a CI system that reads nothing but this file still fails a model that was not qualified.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from xml.etree import ElementTree

# The characters that XML forbids, and those that change the direction of text.
_ILLEGAL = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff\u202a-\u202e\u2066-\u2069]"
)


@dataclass
class Check:
    """The result of one test, which becomes a `testcase` element."""

    classname: str
    name: str
    outcome: str = "passed"  # Or "failure", "error", "skipped".
    message: str = ""
    seconds: float = 0.0
    type: str = ""  # The `type` attribute of the outcome's element, such as "not-applicable".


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
    seal: str = ""  # Hashes of the sign-off's keys, which show a later edit. See seal.py.


def render(*suites: Suite) -> bytes:
    """Return the content of a junit.xml that holds these suites."""
    root = ElementTree.Element("testsuites")
    for suite in suites:
        _add_suite(root, suite)
    return ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)


def _add_suite(root: ElementTree.Element, suite: Suite) -> None:
    name = printable(suite.name)
    summary = "\n".join([f"{name}: {suite.verdict}", *suite.reasons])
    signoff_outcome = "passed" if suite.verdict == "qualified" else "failure"
    signoff = Check(name, "signoff", signoff_outcome, summary)
    results = [*suite.results, signoff]

    element = ElementTree.SubElement(root, "testsuite", name=name, tests=str(len(results)))
    outcomes = [result.outcome for result in results]
    element.set("failures", str(outcomes.count("failure")))
    element.set("errors", str(outcomes.count("error")))
    element.set("skipped", str(outcomes.count("skipped")))
    element.set("time", f"{sum(result.seconds for result in results):.3f}")

    properties = ElementTree.SubElement(element, "properties")
    ElementTree.SubElement(properties, "property", name="verdict", value=suite.verdict)
    if suite.seal:
        ElementTree.SubElement(properties, "property", name="seal", value=suite.seal)

    for result in suite.results:
        _add_test_case(element, result)
    signoff_case = _add_test_case(element, signoff)
    notes = [summary, *(f"caveat: {caveat}" for caveat in suite.caveats)]
    ElementTree.SubElement(signoff_case, "system-out").text = printable("\n".join(notes))


def _add_test_case(suite: ElementTree.Element, result: Check) -> ElementTree.Element:
    """Add a `testcase` element to the suite, and return it."""
    case = ElementTree.SubElement(suite, "testcase", time=f"{result.seconds:.3f}")
    case.set("classname", printable(result.classname))
    case.set("name", printable(result.name))
    if result.outcome != "passed":
        # Some readers show only the message, others only the body.
        text = printable(result.message)
        attributes = {"type": result.type} if result.type else {}
        ElementTree.SubElement(case, result.outcome, attributes, message=text).text = text
    return case
