"""Runs one check of the target JetPack release, such as "operators", on each of a model's files."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from qualify.candidate.memory_fit import memory_findings
from qualify.candidate.part import Part
from qualify.evidence import EngineBuild, TargetCheck
from qualify.graph.outline import Footprint
from qualify.reference.reference import Reference

NEED_SIZES = ("tensor_volume", "memory")


def problems(
    check: str,
    parts: list[Part],
    about: Callable[[Part, str], str],
    reference: Reference,
    built: EngineBuild | None,
) -> list[str]:
    """The lines that say why the target cannot load the files. Lesser findings become caveats.

    `about` puts a part's name before a line. `built` is the host's engine, if there is one.
    """

    def footprint(part: Part) -> Footprint:
        return part.findings.footprint(part.largest_dims)

    def together() -> Footprint:
        """The weights of all parts, which are in memory at once, and the largest activations."""
        busiest = max(map(footprint, parts), key=lambda found: found.activation_bytes)
        return replace(busiest, weight_bytes=sum(footprint(part).weight_bytes for part in parts))

    run = reference.run
    if check in NEED_SIZES:
        run.send(together())
    if check == "memory":
        findings = list(memory_findings(reference.entry, together(), built))
    else:
        findings = [
            replace(finding, text=about(part, finding.text))
            for part in parts
            for finding in part.findings.on_target(check, partial(footprint, part))
        ]
    run.send(TargetCheck(check, findings))
    for finding in findings:
        if not finding.fatal:
            run.caveat("target", f"{reference.entry.target}: {finding.text}")
    return [finding.text for finding in findings if finding.fatal]
