"""`qualify compare`: what changed between bundles, on one screen."""

import textwrap
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from qualify.portable.files import read_answers, read_signoff, tampering, well_formed
from qualify.portable.junit import printable
from qualify.portable.seal import disagreements
from qualify.report import precisions, scores, terminal
from qualify.report.device_results import last_results, mismatch

_MOST_SAMPLES = 8
_MOST_ROWS = 6  # Of one group of facts.
_COLUMNS, _LEAST_COLUMN = 76, 20  # Letters for all the bundles' columns together, and for one.
_ALWAYS_SHOWN = 2  # The first groups, the verdict and the metrics, show even if they are the same.
_LIMITS = ("atol", "rtol", "cosine")
Facts = dict[str, str]  # The heading of a row -> one bundle's cell in it.


class Bundle(NamedTuple):
    """What is compared of one bundle."""

    folder: Path
    signoff: Any
    answers: Any  # Each sample's decision. None in the earliest bundles.
    facts: list[Facts]  # In groups, of which every bundle has the same number.
    devices: Facts
    warnings: list[str]


def compare(folders: list[Path]) -> None:
    """Print a table of what differs, and the samples whose decision is not the first bundle's."""
    bundles = list(map(_read, folders))
    first, *others = bundles
    rows, unchanged = _rows(bundles)
    lines = _aligned([["", *map(str, folders)], *rows])
    if unchanged:
        text = f"unchanged: {', '.join(dict.fromkeys(unchanged))}"
        lines += textwrap.wrap(text, 100, subsequent_indent="  ")
    if any(row[0] == "kernels" for row in rows):
        lines.append(precisions.KERNELS)
    for other in others:
        lines.append("")
        if len(others) > 1:
            lines.append(f"{first.folder} to {other.folder}:")
        lines += _decisions(first, other, _MOST_SAMPLES // len(others))
    lines += [text for bundle in bundles for text in bundle.warnings]
    print(printable("\n".join(lines)))


def _rows(bundles: list[Bundle]) -> tuple[list[list[str]], list[str]]:
    """The table's rows, and the names of the groups of facts in which nothing differs."""
    rows: list[list[str]] = []
    unchanged: list[str] = []
    for index, group in enumerate(zip(*(bundle.facts for bundle in bundles))):
        every_row = _side_by_side(group)
        shows_all = index < _ALWAYS_SHOWN or len(bundles) == 1
        shown = [row for row in every_row if shows_all or len(set(row[1:])) > 1]
        rows += shown[:_MOST_ROWS]
        if len(shown) > _MOST_ROWS:
            blanks = [""] * (len(bundles) - 1)
            rows.append(["...", f"and {len(shown) - _MOST_ROWS} more", *blanks])
        if not shown:
            unchanged += [row[0].split()[0] for row in every_row]
    return rows + _side_by_side([bundle.devices for bundle in bundles]), unchanged


def _side_by_side(by_bundle: Sequence[Facts]) -> list[list[str]]:
    """A row for each heading that any bundle has."""
    headings = dict.fromkeys(heading for facts in by_bundle for heading in facts)
    return [[heading, *(facts.get(heading, "-") for facts in by_bundle)] for heading in headings]


def _aligned(rows: list[list[str]]) -> list[str]:
    """The rows as lines that fit a screen."""
    bundle_count = len(rows[0]) - 1
    most_width = max(_LEAST_COLUMN, _COLUMNS // max(2, bundle_count))
    rows = [[heading, *(_cut(cell, most_width) for cell in cells)] for heading, *cells in rows]
    widths = [max(map(len, column)) for column in zip(*rows)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _cut(text: str, width: int) -> str:
    """The text without its middle if it is too long, since the end of a path tells most."""
    text = " ".join(text.split())
    if len(text) <= width:
        return text
    head = width // 3
    tail = width - head - len("...")
    return f"{text[:head]}...{text[-tail:]}"


def _read(folder: Path) -> Bundle:
    with well_formed(folder):
        signoff = read_signoff(folder)
        # A bundle that was kept only for comparing may have lost its model.
        changed = [text for text in tampering(folder, signoff["files"]) if "missing" not in text]
        if not changed:
            unsealed = disagreements(folder, signoff)
            changed = unsealed if signoff["verdict"] == "qualified" else []
        warnings = [f"{folder}: {text}" for text in changed[:2]]
        if "entry" not in signoff:
            lacks = "its entry, commit, samples' hash or each sample's decision"
            warnings.append(f"{folder} is from an earlier qualify, and does not record {lacks}")
        facts = list(_facts(folder, signoff))
        devices = _device_facts(folder, signoff)
        return Bundle(folder, signoff, read_answers(folder, signoff), facts, devices, warnings)


def _facts(folder: Path, signoff: Any) -> Iterator[Facts]:
    """The groups of facts, always in the same order. A group that a bundle lacks is empty."""

    def one(heading: str, key: str, worded: Callable[[Any], str] = str) -> Facts:
        return {heading: worded(signoff[key])} if signoff.get(key) else {}

    def each(prefix: str, values: Any, worded: Callable[[Any], str] = str) -> Facts:
        return {f"{prefix} {key}": worded(value) for key, value in (values or {}).items()}

    rules = signoff.get("tolerances", {})
    limits = {f"{name} {key}": rule[key] for name, rule in rules.items() for key in _LIMITS}
    entry = signoff.get("entry", {})
    gates = {key: entry[key] for key in entry if key.startswith(("min_", "max_", "budget"))}
    figures = {
        figure["title"]: f"{scores.value(figure)} of {figure['labelled']}"
        for figure in scores.figures(signoff)
    }
    yield {"date": terminal.when(signoff), "verdict": signoff["verdict"]}
    yield figures or {"accuracy": "-"}
    yield from (one(key, key) for key in ("model", "task", "precision", "engine"))
    yield one("checkpoint", "checkpoint", lambda _: terminal.source(signoff))
    yield one("project", "git", _commit)
    yield one("target", "target", lambda target: target["name"])
    yield one("samples", "samples", _samples)
    yield one("agreement", "agreement", lambda of: signoff.get("sample_agreement", of["summary"]))
    yield each("error", signoff.get("worst_errors"), "{:.1e}".format)
    yield each("limit", limits, "{:.4g}".format)
    yield each("gate", gates)
    yield one("required-agreement", "replay", lambda replay: str(replay["least_agreement"]))
    yield each("axis", signoff.get("axes"), lambda ends: "{} to {}".format(*ends))
    yield each("version", signoff.get("versions"))
    yield from _sizes(folder, signoff)


def _commit(git: Any) -> str:
    short = str(git["commit"][:12])
    return f"{short} dirty" if git["dirty"] else short


def _samples(samples: Any) -> str:
    return f"{samples['used']} of {samples['source']} {samples.get('sha256', '')[:8]}"


def _sizes(folder: Path, signoff: Any) -> Iterator[Facts]:
    """Three groups: the size of the model's files, and the engine's kernels and size."""
    files = [folder / name for name in signoff["files"] if name.startswith("model/")]
    size = sum(file.stat().st_size for file in files if file.is_file())
    digits = 1 if size > 1e6 else 3
    yield {"size": f"{size / 1e6:,.{digits}f} MB"} if size else {}
    built = signoff.get("engine_build") or {}
    yield {"kernels": str(built["plan"]["kernels"])} if built.get("plan") else {}
    engine_bytes = built.get("engine_bytes")
    yield {"engine size": f"{engine_bytes / 1e6:,.1f} MB"} if engine_bytes else {}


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
    """A count of the samples whose decision changed, and a line each for `most` of them."""
    if old.answers is None or new.answers is None:
        lacking = " and ".join(str(b.folder) for b in (old, new) if b.answers is None)
        yield f"decisions cannot be compared: {lacking} records none"
        return
    before = {row["id"]: row for row in old.answers}
    shared = [(row, before[row["id"]]) for row in new.answers if row["id"] in before]
    names = {row[key] for row in new.answers for key in ("label", "onnx")}

    def only_renamed(row: Any, was: Any) -> bool:
        return was["onnx"] not in names and was["onnx_class"] == row["onnx_class"] is not None

    changed = [
        (_effect(row, was), row, was)
        for row, was in shared
        if row["onnx"] != was["onnx"] and not only_renamed(row, was)
    ]
    effects = [effect for effect, _, _ in changed]
    line = f"{len(changed)} of {len(shared)} shared samples changed their decision"
    for effect in ("now wrong", "now right"):
        if effect in effects:
            line += f", {effects.count(effect)} {effect}"
    yield line
    # In reverse alphabetical order, those that are now wrong come first.
    for effect, row, was in sorted(changed, key=lambda item: item[0], reverse=True)[:most]:
        sample = _cut(row["sample"] or row["id"], 44)
        change = f"{_cut(was['onnx'], 18)} -> {_cut(row['onnx'], 18)}"
        yield f"  {effect:<11}{change}: {sample}"


def _effect(row: Any, was: Any) -> str:
    """Whether a changed decision is "now right" or "now wrong". Empty if it is neither."""
    is_right, was_right = (
        answer["onnx"].casefold() == str(answer["label"]).casefold() for answer in (row, was)
    )
    if is_right == was_right or row["label"] is None:
        return ""
    return "now right" if is_right else "now wrong"
