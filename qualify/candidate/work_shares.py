"""What a file in low precision has gained."""

from collections import Counter, defaultdict

from qualify.evidence import WorkShares
from qualify.graph.layers import layer_names
from qualify.graph.outline import Work
from qualify.portable.arrays import Shape


def work_shares(work: list[Work], shape: Shape, file_bytes: int) -> WorkShares:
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
