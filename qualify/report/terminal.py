"""The closing summary, for the terminal and for a CI job's page."""

import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

from qualify.portable.junit import printable
from qualify.report import precisions
from qualify.report.gate import own_device
from qualify.report.stored import Signoff

HEADINGS = ("model", "verdict", "worst error", "agreement", "shapes", "accuracy")


def cells(signoff: Signoff) -> tuple[str, ...]:
    error = "-" if (worst := signoff.get("worst_error")) is None else f"{worst:.1e}"
    faults = {run["fault"] for run in signoff["runs"]} - {"", "value", "decision"}
    agreement, shapes = signoff["agreement"]["summary"], str(len(signoff["shapes"]))
    accuracy = (
        f"{found['onnx']:.1%} of {found['labelled']:,}"
        if (found := signoff.get("accuracy"))
        else "-"
    )
    error = min(faults, default=error)
    return signoff["model"], signoff["verdict"], error, agreement, shapes, accuracy


def when(signoff: Signoff) -> str:
    return f"{signoff['date'][:16].replace('T', ' ')} UTC"


def source(signoff: Signoff) -> str:
    found = signoff.get("checkpoint")
    return f"{found['name']} at {found['revision'][:12]}" if found else "unknown"


def commit(signoff: Signoff) -> str:
    git = signoff["git"]
    return f"commit {git['commit'][:12]}{', with uncommitted changes' * git['dirty']}"


def compiled(signoff: Signoff) -> str:
    """The plan of the engine that the host built, or nothing."""
    built = signoff.get("engine_build") or {}
    if not (plan := built.get("plan")):
        return ""
    products = ", ".join(f"{count} {name.upper()}" for name, count in plan["products"].items())
    fused = f"{plan['fused_attentions']} of {built['attentions']} attentions fused"
    parts = [f"{plan['kernels']} kernels", *[fused] * bool(built["attentions"])]
    parts += [f"products: {products}"] * bool(products)
    return "; ".join([*parts, f"{built['engine_bytes'] / 1e6:,.1f} MB"])


def _advice(signoff: Signoff) -> list[str]:
    return [signoff["advice"]] if "advice" in signoff else []


def _remarks(signoff: Signoff) -> list[str]:
    if signoff["verdict"] == "qualified":
        plan = compiled(signoff)
        about = plan and f"Compiled plan: {plan}. Kernels are evidence of speed, not speed."
        return [*filter(None, [about]), *signoff["caveats"]]
    return [*signoff["reasons"][:3], *signoff["urgent"]]


def notes(signoffs: list[Signoff]) -> Iterator[str]:
    """Why a model is not qualified, or else its caveats. One that models share is told once."""
    owners: dict[str, list[str]] = {}
    for remarks in (_advice, _remarks):
        for signoff in signoffs:
            for text in remarks(signoff):
                owners.setdefault(text, []).append(signoff["model"])
    scored = {s["model"]: s["accuracy"].get("rows") for s in signoffs if "accuracy" in s}
    if len(set(scored.values())) > 1:
        owners["These accuracies are not all on the same rows."] = list(scored)
    for text, models in owners.items():
        who = ", ".join(models) if len(models) < 4 else f"{len(models)} models"
        yield from textwrap.wrap(
            printable(f"{who}: {text}"), 100, subsequent_indent="  ", break_long_words=False
        )
    yield ""


def table(signoffs: list[Signoff], reports: str) -> Iterator[tuple[str, str]]:
    """Each line, after the verdict that it shows."""
    rows = [(*HEADINGS, "files"), *((*cells(s), f"{reports}/{s['model']}/") for s in signoffs)]
    yield from _aligned(rows)


def precision_table(family: list[Signoff], reports: Path) -> Iterator[tuple[str, str]]:
    """Likewise, with the entry's name at its head."""
    rows = [precisions.cells(s, own_device(reports / s["model"], s)) for s in family]
    yield from _aligned([(family[0]["family"], *precisions.HEADINGS[1:]), *rows])


def _aligned(rows: list[tuple[str, ...]]) -> Iterator[tuple[str, str]]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    for at, row in enumerate(rows):
        yield row[1] if at else "", "  ".join(map(str.ljust, row, widths)).rstrip()


def markdown(signoffs: list[Signoff]) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~#@!$]", lambda mark: f"&#{ord(mark[0])};", printable(text))

    rows = [HEADINGS, ("---",) * len(HEADINGS), *map(cells, signoffs)]
    lines = ["### qualify", "", *(f"| {' | '.join(map(escaped, row))} |" for row in rows), ""]
    lines += [
        f"- {escaped(s['model'])}: {escaped(text)}"
        for s in signoffs
        for text in (*_advice(s), *_remarks(s))
    ]
    return "\n".join(lines) + "\n\n"
