"""What a file in low precision has gained."""

from collections import Counter, defaultdict

from qualify.candidate.part import Part
from qualify.evidence import WorkShares
from qualify.graph.layers import layer_names
from qualify.graph.outline import Work
from qualify.portable.arrays import Shape
from qualify.reference.reference import Reference


def record_work(parts: list[Part], file_bytes: int, reference: Reference) -> None:
    shape, run = reference.space.usual, reference.run
    work = [item for part in parts for item in part.findings.multiply_adds(part.dims_at(shape))]
    run.send(found := _shares(work, shape, file_bytes))
    if unknown := [item.node for item in work if not item.count]:
        text = f"The shares of multiply-adds leave out {len(unknown)} nodes of unknown size"
        run.caveat("unknown-work", f"{text}, first '{unknown[0]}'.")
    if (full := found.shares.get("fp32", 0)) > 0.5:
        run.caveat("mostly-fp32", f"{full:.0%} of this file's multiply-adds are still in FP32.")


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
