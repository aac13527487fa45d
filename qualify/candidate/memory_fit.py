"""Whether a model's engines fit in the memory of each module that it ships to."""

from collections.abc import Iterator

from qualify.config.entry import Entry
from qualify.evidence import EngineBuild
from qualify.graph.outline import Finding, Footprint
from qualify.portable.arrays import describe_shape

_VISIBLE_SHARE = 0.93  # An 8 GB Orin Nano shows 7620 MB.
_GIGABYTE = 2**30


def memory_findings(entry: Entry, sizes: Footprint, built: EngineBuild | None) -> Iterator[Finding]:
    """A fatal finding for each module that is too small, and a caveat for each that is half full.

    The builder's own figures are used if it built the whole file. Otherwise `sizes` are.
    """
    if built and built.has_memory_figures:
        source, needs = "NVIDIA's builder plans", (built.weight_bytes, built.activation_bytes)
    else:
        source, needs = "the graph has an estimated", (sizes.weight_bytes, sizes.activation_bytes)
    # Both figures are of the FP32 file, which --fp16 at best halves.
    share = 0.5 if entry.engine == "fp16" else 1
    weights, activations = (share * count / _GIGABYTE for count in needs)
    memories: dict[str, float] = {module.name: module.memory_gb for module in entry.fleet}
    if entry.memory_gb:
        memories["`memory_gb`"] = entry.memory_gb
    for name, gigabytes in memories.items():
        visible = gigabytes * _VISIBLE_SHARE
        if weights + activations > visible / 2:
            yield Finding(
                f"{source} {weights:.3g} GB of weights and {activations:.3g} GB of activations at "
                f"{describe_shape(sizes.shape)}. They must share the {visible:.3g} GB that {name} "
                "leaves with the system. Lower `axes`, use FP16, or choose a larger module.",
                fatal=weights + activations > visible,
            )
