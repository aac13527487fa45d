"""`qualify compare`: what changed between bundles, on one screen."""

import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from qualify.portable.files import read_answers, read_signoff, tampering, well_formed
from qualify.portable.junit import printable
from qualify.portable.seal import disagreements
from qualify.report import precisions, scores, terminal
from qualify.report.device_results import last_results, mismatch

_MOST_SAMPLES = 8
_MOST_ROWS = 6  # Of one kind.
_COLUMNS, _LEAST_COLUMN = 76, 20
_ALWAYS = 2  # The first kinds, the verdict and the metrics, are shown even if they are the same.
_LIMITS = ("atol", "rtol", "cosine")
Facts = dict[str, str]


class Bundle(NamedTuple):
    folder: Path
    signoff: Any
    answers: Any
    facts: list[Facts]  # Kind by kind.
    devices: Facts
    warnings: list[str]


def compare(folders: list[Path]) -> None:
    """Decisions are compared with the first's."""
    first, *others = bundles = list(map(_read, folders))
    rows, same = [["", *map(str, folders)]], []
    for at, kind in enumerate(zip(*(bundle.facts for bundle in bundles))):
        keys = dict.fromkeys(key for facts in kind for key in facts)
        every = [[key, *(facts.get(key, "-") for facts in kind)] for key in keys]
        shown = [row for row in every if len({*row[1:]}) > 1 or at < _ALWAYS or not others]
        rows += shown[:_MOST_ROWS]
        if more := len(shown[_MOST_ROWS:]):
            rows.append(["...", f"and {more} more", *[""] * len(others)])
        same += [row[0].split()[0] for row in every if not shown]
    for key in dict.fromkeys(key for bundle in bundles for key in bundle.devices):
        rows.append([key, *(bundle.devices.get(key, "-") for bundle in bundles)])
    width = max(_LEAST_COLUMN, _COLUMNS // max(2, len(bundles)))
    cut = [[row[0], *(_cut(cell, width) for cell in row[1:])] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cut)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cut]
    if same:
        unchanged = f"unchanged: {', '.join(dict.fromkeys(same))}"
        lines += textwrap.wrap(unchanged, 100, subsequent_indent="  ")
    if any(row[0] == "kernels" for row in rows):
        lines.append(precisions.KERNELS)
    for other in others:
        lines += ["", *[f"{first.folder} to {other.folder}:"] * (len(others) > 1)]
        lines += _decisions(first, other, _MOST_SAMPLES // len(others))
    lines += [text for bundle in bundles for text in bundle.warnings]
    print(printable("\n".join(lines)))


def _cut(text: str, width: int) -> str:
    """The end of a path or a name tells most."""
    text = " ".join(text.split())
    return (
        text if len(text) <= width else f"{text[: width // 3]}...{text[width // 3 + 3 - width :]}"
    )


def _read(folder: Path) -> Bundle:
    with well_formed(folder):
        signoff = read_signoff(folder)
        # A bundle that was kept only for comparing may have lost its model.
        changed = [text for text in tampering(folder, signoff["files"]) if "missing" not in text]
        changed = changed or disagreements(folder, signoff) * (signoff["verdict"] == "qualified")
        warnings = [f"{folder}: {text}" for text in changed[:2]]
        if "entry" not in signoff:
            lacks = "its entry, commit, samples' hash or each sample's decision"
            warnings.append(f"{folder} is from an earlier qualify, and does not record {lacks}")
        facts = list(_facts(folder, signoff))
        devices = _device_facts(folder, signoff)
        return Bundle(folder, signoff, read_answers(folder, signoff), facts, devices, warnings)


def _facts(folder: Path, signoff: Any) -> Iterator[Facts]:
    def one(name: str, key: str, worded: Callable[[Any], str] = str) -> Facts:
        return {name: worded(signoff[key])} if signoff.get(key) else {}

    def each(kind: str, values: Any, worded: Callable[[Any], str] = str) -> Facts:
        return {f"{kind} {key}": worded(value) for key, value in (values or {}).items()}

    rules = signoff.get("tolerances", {})
    limits = {f"{name} {key}": rule[key] for name, rule in rules.items() for key in _LIMITS}
    weights = [folder / name for name in signoff["files"] if name.startswith("model/")]
    size = sum(file.stat().st_size for file in weights if file.is_file())
    yield {"date": terminal.when(signoff), "verdict": signoff["verdict"]}
    figures = {f["title"]: f"{scores.value(f)} of {f['labelled']}" for f in scores.figures(signoff)}
    yield figures or {"accuracy": "-"}
    yield from (one(key, key) for key in ("model", "task", "precision", "engine"))
    yield one("checkpoint", "checkpoint", lambda _: terminal.source(signoff))
    yield one("project", "git", lambda git: git["commit"][:12] + " dirty" * git["dirty"])
    yield one("target", "target", lambda target: target["name"])
    yield one(
        "samples", "samples", lambda s: f"{s['used']} of {s['source']} {s.get('sha256', '')[:8]}"
    )
    yield one(
        "agreement", "agreement", lambda tally: signoff.get("sample_agreement", tally["summary"])
    )
    yield each("error", signoff.get("worst_errors"), "{:.1e}".format)
    yield each("limit", limits, "{:.4g}".format)
    yield each(
        "gate",
        {
            k: v
            for k, v in signoff.get("entry", {}).items()
            if k.startswith(("min_", "max_", "budget"))
        },
    )
    yield one("required-agreement", "replay", lambda replay: str(replay["least_agreement"]))
    yield each("axis", signoff.get("axes"), lambda ends: "{} to {}".format(*ends))
    yield each("version", signoff.get("versions"))
    yield {"size": f"{size / 1e6:,.{1 if size > 1e6 else 3}f} MB"} if size else {}
    built = signoff.get("engine_build") or {}
    yield {"kernels": str(built["plan"]["kernels"])} if built.get("plan") else {}
    yield (
        {"engine size": f"{built['engine_bytes'] / 1e6:,.1f} MB"}
        if built.get("engine_bytes")
        else {}
    )


def _device_facts(folder: Path, signoff: Any) -> Facts:
    """Each module's verdict, latency and power mode."""
    facts = {f"device {module}": "not replayed" for module in signoff.get("modules", ())}
    for result in last_results(folder):
        report, module = result.report, f" {result.module}" if result.module else ""
        if mismatch(signoff, report):
            continue
        facts[f"device{module}"] = f"{report['verdict']} on {report['provider']}"
        if timed := report.get("latency_ms"):
            shape = " x ".join(map(str, report["latency_shape"].values()))
            times = f"p50 {timed['p50']:.3g}, p95 {timed['p95']:.3g} ms"
            facts[f"latency{module}"] = f"{times} at {shape}"
        if mode := report.get("power_mode"):
            facts[f"power mode{module}"] = mode
    return facts


def _decisions(old: Bundle, new: Bundle, most: int) -> Iterator[str]:
    if old.answers is None or new.answers is None:
        lacking = " and ".join(str(b.folder) for b in (old, new) if b.answers is None)
        yield f"decisions cannot be compared: {lacking} records none"
        return
    before = {row["id"]: row for row in old.answers}
    shared = [(row, before[row["id"]]) for row in new.answers if row["id"] in before]
    names = {row[key] for row in new.answers for key in ("label", "onnx")}

    def only_renamed(row: Any, was: Any) -> bool:
        return was["onnx"] not in names and was["onnx_class"] == row["onnx_class"] is not None

    def effect(row: Any, was: Any) -> str:
        now, then = (s["onnx"].casefold() == str(s["label"]).casefold() for s in (row, was))
        return "" if now == then or row["label"] is None else "now right" if now else "now wrong"

    changed = [(a, b) for a, b in shared if a["onnx"] != b["onnx"] and not only_renamed(a, b)]
    effects = [effect(*pair) for pair in changed]
    tally = "".join(f", {effects.count(e)} {e}" for e in ("now wrong", "now right") if e in effects)
    yield f"{len(changed)} of {len(shared)} shared samples changed their decision{tally}"
    for row, was in sorted(changed, key=lambda pair: effect(*pair), reverse=True)[:most]:
        sample = _cut(row["sample"] or row["id"], 44)
        change = " -> ".join(_cut(side["onnx"], 18) for side in (was, row))
        yield f"  {effect(row, was):<11}{change}: {sample}"
