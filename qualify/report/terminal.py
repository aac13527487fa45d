"""The closing summary, for the terminal and for a CI job's page."""

import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from qualify.portable.judge.result import MEASURED
from qualify.portable.junit import printable
from qualify.report import precisions, scores
from qualify.report.device_results import results_for_bundle
from qualify.report.stored import Signoff

HEADINGS = ("model", "verdict", "worst error", "limit", "agreement", "inputs", "shapes", "accuracy")
REUSED = (
    "onnxruntime's results were reused from an earlier run with the same file, inputs, runtime and "
    "processor. --fresh runs everything."
)
_CAVEATS = "Each [id] has an entry in the manual's caveats.md."


def cells(signoff: Signoff) -> tuple[str, ...]:
    """A model's row under `HEADINGS`."""
    agreement, shapes = signoff["agreement"]["summary"], str(len(signoff["shapes"]))
    inputs = str(signoff["inputs"]["distinct"]) if "inputs" in signoff else "-"
    results = (*_nearest_to_its_limit(signoff), agreement, inputs, shapes, scores.headline(signoff))
    return signoff["model"], signoff["verdict"], *results


def _nearest_to_its_limit(signoff: Signoff) -> tuple[str, str]:
    """The error that came nearest to its limit, and that limit. Or the fault that left none."""
    faults = {run["fault"] for run in signoff["runs"]} - {*MEASURED}
    if faults or not signoff["runs"]:
        return min(faults, default="-"), "-"
    run = max(signoff["runs"], key=lambda run: run["ratio"])
    error = run["ratio"] * run["limit"] if run["limit"] else run["error"]
    if run.get("of_row"):
        return f"{error:.0%} of a row", f"{run['limit']:.0%}"
    return f"{error:.1e}", f"{run['limit']:.1e}"


def caveats(signoff: Signoff, standing: bool) -> list[str]:
    """The caveats with their ids: those of every run if `standing`, or else those of this model."""
    ids = signoff.get("caveat_ids") or [""] * len(signoff["caveats"])
    return [
        f"{text} [{id}]" if id else text
        for id, text in zip(ids, signoff["caveats"])
        if (text in signoff.get("standing", ())) == standing
    ]


def when(signoff: Signoff) -> str:
    return f"{signoff['date'][:16].replace('T', ' ')} UTC"


def source(signoff: Signoff) -> str:
    found = signoff.get("checkpoint")
    return f"{found['name']} at {found['revision'][:12]}" if found else "unknown"


def commit(signoff: Signoff) -> str:
    git = signoff["git"]
    text = f"commit {git['commit'][:12]}"
    return f"{text}, with uncommitted changes" if git["dirty"] else text


def compiled(signoff: Signoff) -> str:
    """The plan of the engine that the host built, or nothing."""
    built = signoff.get("engine_build") or {}
    if not (plan := built.get("plan")):
        return ""
    parts = [f"{plan['kernels']} kernels"]
    if built["attentions"]:
        parts.append(f"{plan['fused_attentions']} of {built['attentions']} attentions fused")
    if counts := [f"{count} {name.upper()}" for name, count in plan["products"].items()]:
        parts.append(f"matmuls and convolutions: {', '.join(counts)}")
    return "; ".join([*parts, f"{built['engine_bytes'] / 1e6:,.1f} MB"])


def _advice(signoff: Signoff) -> list[str]:
    return [signoff["advice"]] if "advice" in signoff else []


def _labels(signoff: Signoff) -> list[str]:
    return [f"Labels: {signoff['labels_read']['summary']}."] if "labels_read" in signoff else []


def _remarks(signoff: Signoff) -> list[str]:
    """What to say of one model: its evidence and caveats, or why it is not qualified."""
    if signoff["verdict"] == "qualified":
        plan = compiled(signoff)
        about = [f"Compiled plan: {plan}.", precisions.KERNELS] if plan else []
        inputs = [signoff["inputs"]["summary"]] if "inputs" in signoff else []
        reused = [REUSED] if signoff.get("results_reused") else []
        return [*inputs, *reused, *about, *caveats(signoff, standing=False)]
    urgent = (text for text in caveats(signoff, False) if text.startswith(tuple(signoff["urgent"])))
    return [*signoff["reasons"][:3], *urgent]


def notes(signoffs: list[Signoff], ran_on_a_device: bool) -> Iterator[str]:
    """Why a model is not qualified, or else its caveats. One that models share is told once."""
    owners: dict[str, list[str]] = {}
    for remarks in (_advice, _labels, _remarks):
        for signoff in signoffs:
            for text in remarks(signoff):
                owners.setdefault(text, []).append(signoff["model"])
    scored = {}  # By model: a hash of the samples that its first metric was taken on.
    for signoff in signoffs:
        if figures := scores.figures(signoff):
            scored[signoff["model"]] = figures[0].get("rows")
    if len(set(scored.values())) > 1:
        owners["These accuracies are not all on the same rows."] = list(scored)
    for text, models in owners.items():
        who = ", ".join(models) if len(models) < 4 else f"{len(models)} models"
        yield from wrapped(f"{who}: {text}")
    standing = _standing(signoffs)
    if ran_on_a_device:
        standing = [text for text in standing if not text.endswith("[host-only]")]
    if standing:
        yield from ("", "True of every such run:")
        yield from (line for text in standing for line in wrapped(text, "  "))
        yield _CAVEATS
    yield ""


def _standing(signoffs: list[Signoff]) -> list[str]:
    passed = (signoff for signoff in signoffs if signoff["verdict"] == "qualified")
    return list(dict.fromkeys(text for signoff in passed for text in caveats(signoff, True)))


def wrapped(text: str, indent: str = "") -> list[str]:
    keys: Any = {"break_long_words": False, "break_on_hyphens": False}
    return textwrap.wrap(
        printable(text), 100, initial_indent=indent, subsequent_indent=f"{indent}  ", **keys
    )


def table(signoffs: list[Signoff], reports: str) -> Iterator[tuple[str, str]]:
    """The table of models. Each line comes after its verdict, which gives its colour."""
    rows = [(*HEADINGS, "files"), *((*cells(s), f"{reports}/{s['model']}/") for s in signoffs)]
    yield from aligned(rows)


def precision_table(family: list[Signoff], reports: Path) -> Iterator[tuple[str, str]]:
    """The table of one entry's precisions, with each line after its verdict."""
    rows = [precisions.cells(s, results_for_bundle(reports / s["model"], s)) for s in family]
    yield from aligned([(family[0]["family"], *precisions.HEADINGS[1:]), *rows])


def aligned(rows: list[tuple[str, ...]]) -> Iterator[tuple[str, str]]:
    """Each row's verdict, which is its second cell, and its line. The first row is the heading."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    for at, row in enumerate(rows):
        verdict = row[1] if at else ""
        yield verdict, "  ".join(map(str.ljust, row, widths)).rstrip()


def markdown(signoffs: list[Signoff]) -> str:
    """The summary for a CI job's page."""

    def escaped(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~#@!$]", lambda mark: f"&#{ord(mark[0])};", printable(text))

    rows = [HEADINGS, ("---",) * len(HEADINGS), *map(cells, signoffs)]
    lines = ["### qualify", "", *(f"| {' | '.join(map(escaped, row))} |" for row in rows), ""]
    lines += [
        f"- {escaped(s['model'])}: {escaped(text)}"
        for s in signoffs
        for text in (*_advice(s), *_remarks(s))
    ]
    lines += [f"- {escaped(text)}" for text in _standing(signoffs)]
    return "\n".join(lines) + "\n\n"
