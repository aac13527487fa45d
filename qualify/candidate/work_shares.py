"""Counts what share of a file's multiply-adds runs in each precision.

An FP16 or INT8 file that does most of its work in FP32 gains no speed, and is rejected.
"""

from collections import Counter, defaultdict

from qualify.candidate.part import Part
from qualify.config.entry import Entry
from qualify.errors import Failure
from qualify.evidence import WorkShares
from qualify.graph.layers import layer_names
from qualify.graph.outline import Work
from qualify.portable.arrays import Shape
from qualify.reference.reference import Reference

_MOST_FP32 = 0.5  # Of the multiply-adds.


def record_work(parts: list[Part], file_bytes: int, reference: Reference) -> None:
    """Record each precision's share, and reject a file that has not gained what its entry asks."""
    shape, run = reference.space.usual, reference.run
    work = [item for part in parts for item in part.findings.multiply_adds(part.dims_at(shape))]
    shares = _shares(work, shape, file_bytes)
    run.send(shares)
    if unknown := [item.node for item in work if not item.count]:
        text = f"The shares of multiply-adds leave out {len(unknown)} nodes of unknown size"
        run.caveat("unknown-work", f"{text}, first '{unknown[0]}'.")
    entry = reference.entry
    full = shares.shares.get("fp32", 0)
    if full <= _MOST_FP32:
        return
    text = f"{full:.0%} of this file's multiply-adds are still in FP32."
    # A file that stores only its weights in INT8 computes in FP32 by design.
    if entry.converts or entry.precision == "fp16":
        kept = {node for part in parts for node in part.findings.kept_in_fp32()}
        rest = [item for item in work if item.node not in kept]
        if _shares(rest, shape, file_bytes).shares.get("fp32", 0) > _MOST_FP32:
            title = f"{entry.where('precision')} is {entry.precision}, but the file is mostly FP32"
            raise Failure(title, [text, *_advice(rest, entry)])
    run.caveat("mostly-fp32", text)


def _advice(work: list[Work], entry: Entry) -> list[str]:
    in_fp32 = sorted((item for item in work if item.precision == "fp32"), key=lambda i: -i.count)
    largest = f"The largest in FP32: {', '.join(item.node for item in in_fp32[:3])}."
    if not entry.converts:
        return [largest, "Convert more of it, or accept this by naming them in `keep_fp32`."]
    return [
        largest,
        "They overflow FP16 or lose too much in it. The page gives each layer's reason.",
        "Remove `precision` and ship FP32, or accept this by naming them in `keep_fp32`.",
    ]


def _shares(work: list[Work], shape: Shape, file_bytes: int) -> WorkShares:
    total = sum(item.count for item in work)
    shares: Counter[str] = Counter()
    layers: dict[str, Counter[str]] = defaultdict(Counter)
    for item, layer in zip(work, layer_names([item.node for item in work])):
        shares[item.precision] += item.count
        layers[layer][item.precision] += item.count

    def of_total(counts: Counter[str]) -> dict[str, float]:
        return {name: round(count / (total or 1), 5) for name, count in counts.most_common()}

    return WorkShares(
        shape, of_total(shares), {name: of_total(c) for name, c in layers.items()}, file_bytes
    )
