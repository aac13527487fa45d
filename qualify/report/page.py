"""report.html and index.html, drawn from the sign-offs alone."""

import json
import re
from functools import cache
from pathlib import Path
from typing import Any

from qualify.config.toml_lines import toml
from qualify.portable.arrays import describe_shape
from qualify.portable.files import INTERFACE, BundleError, onnx_files, read_signoff, write_atomic
from qualify.portable.junit import printable
from qualify.portable.logs import giving_up
from qualify.portable.replay.report import engines_of
from qualify.report import charts, device_rows, precisions, scores, terminal
from qualify.report.device_results import results_for_bundle
from qualify.report.gate import DeviceGate
from qualify.report.stages import stages
from qualify.report.stored import Signoff


@cache
def _environment() -> Any:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("qualify.report"),
        autoescape=True,
        extensions=["jinja2.ext.do"],
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters["shape"] = describe_shape
    environment.filters["sum_of_values"] = lambda table: sum(table.values())
    environment.filters.update(code=_with_code, toml=toml)
    environment.globals.update(
        charts=charts,
        device_rows=device_rows,
        scores=scores,
        caveats=terminal.caveats,
        onnx_files=onnx_files,
        engines_of=engines_of,
        precisions=precisions,
        cells=terminal.cells,
        commit=terminal.commit,
    )
    return environment


def _with_code(text: str) -> Any:
    """A message as HTML, with what it puts in backticks as code. A test to paste stays as it is."""
    from markupsafe import Markup

    message, blank, rest = printable(text).partition("\n\n")
    parts = enumerate(re.split(r"`([^`\n]+)`", message))
    marked = (Markup("<code>{}</code>").format(part) if at % 2 else part for at, part in parts)
    return Markup().join([*marked, blank, rest])


def _write(path: Path, **values: Any) -> None:
    html = _environment().get_template(path.name).render(values)
    write_atomic(path, html.encode())


def write_report(
    folder: Path, signoff: Signoff, tampering: list[str] | None = None, engine: Path | None = None
) -> None:
    """Draw a bundle's page. `tampering` and `engine` come from `qualify verify`."""
    gate = DeviceGate(folder, signoff, engine)
    intact = signoff["verdict"] == "qualified" and not tampering
    _write(
        folder / "report.html",
        s=signoff,
        gate=gate,
        tampering=tampering,
        stages=stages(signoff, gate),
        interface=json.loads((folder / INTERFACE).read_bytes())
        if intact and INTERFACE in signoff["files"]
        else None,
        engine_scores=list(scores.engine_lines(folder, signoff)) if intact else [],
    )


def write_index(reports: Path) -> None:
    """Draw the page that lists every bundle in `reports`."""
    signoffs = []
    for path in sorted(reports.glob("*/signoff.json")):
        with giving_up(f"listing {path.parent} in the index", BundleError, KeyError):
            signoff = read_signoff(path.parent)
            row = {"cells": terminal.cells(signoff), "page": (path.parent / "report.html").exists()}
            row["choice"] = precisions.cells(signoff, results_for_bundle(path.parent, signoff))
            signoffs.append(signoff | row | {"folder": path.parent.name})
    _write(reports / "index.html", signoffs=signoffs)
