"""What tells a model's precisions apart: one table, and whether INT8 is worth having."""

from collections.abc import Iterator

from qualify.portable.judge.policy import POLICIES
from qualify.report import scores
from qualify.report.device_results import DeviceResult
from qualify.report.stored import Signoff

HEADINGS = ("precision", "verdict", "accuracy", "agreement", "kernels", "engine", "latency")
KERNELS = "Kernel counts are evidence of speed, not a measure of it."
NOTE = f"Agreement is on the samples. {KERNELS}"
# Of the multiply-adds. INT8 at best halves a layer's time, so with half of the work in INT8 the
# whole model gains a quarter at most.
_LEAST_SHARE = 0.5


def families(signoffs: list[Signoff]) -> dict[str, list[Signoff]]:
    """The models that come from one entry with several precisions, the widest first."""
    found: dict[str, list[Signoff]] = {}
    for signoff in sorted(signoffs, key=lambda s: list(POLICIES).index(_precision(s))):
        if "family" in signoff:
            found.setdefault(signoff["family"], []).append(signoff)
    return found


def _precision(signoff: Signoff) -> str:
    """The precision that the entry asked for. A run that failed early has found no other."""
    return str(dict(signoff.get("entry", ())).get("precision", "fp32"))


def cells(signoff: Signoff, replays: list[DeviceResult]) -> tuple[str, ...]:
    """The row under `HEADINGS`. `replays` are the last results of this very bundle."""
    built = signoff.get("engine_build") or {}
    latencies = []
    for replay in replays:
        if timed := replay.report.get("latency_ms"):
            where = replay.module or replay.report["provider"]
            latencies.append(f"{timed['p50']:.3g} ms on {where}")
    return (
        _precision(signoff),
        signoff["verdict"],
        scores.headline(signoff),
        signoff.get("sample_agreement", "-"),
        str(built["plan"]["kernels"]) if built.get("plan") else "-",
        f"{built['engine_bytes'] / 1e6:,.1f} MB" if built.get("engine_bytes") else "-",
        ", ".join(latencies) or "not replayed",
    )


def unlike(family: list[Signoff]) -> str:
    """A warning if one entry's precisions were not run on the same samples and checkpoint."""
    bases = {
        (s["samples"]["used"], s["samples"].get("sha256"), s["checkpoint"]["content_hash"])
        for s in family
        if "samples" in s
    }
    if len(bases) > 1:
        return "These are not from the same samples and checkpoint. Run them again."
    return ""


def against_int8(signoff: Signoff) -> str:
    """Advice to use FP16 in place of this INT8 file, or an empty string."""
    reasons = list(_shortcomings(signoff)) if signoff.get("precision") == "int8" else []
    advice = 'Use precision = "fp16", unless a replay of both shows otherwise.'
    return f"INT8 is not worth it here: {'; '.join(reasons)}. {advice}" if reasons else ""


def _shortcomings(signoff: Signoff) -> Iterator[str]:
    """Each way in which the INT8 file's engine is no better than the same file's in FP16."""
    shares = (signoff.get("multiply_adds") or {}).get("shares")
    share = shares.get("int8", 0) if shares else 1  # Unknown work is not held against it.
    if share < _LEAST_SHARE:
        yield f"only {share:.0%} of the multiply-adds are in INT8"
    int8_build = signoff.get("engine_build") or {}
    fp16_build = int8_build.get("in_fp16") or {}
    if not (int8_build.get("plan") and fp16_build.get("plan")):
        return
    int8, fp16 = int8_build["plan"], fp16_build["plan"]
    if int8["fused_attentions"] < fp16["fused_attentions"]:
        yield "it fuses fewer attentions than FP16"
    # "products" counts the matrix multiplications and convolutions in each precision.
    in_fp32 = int8["products"].get("fp32", 0)
    if in_fp32 > fp16["products"].get("fp32", 0):
        yield f"{in_fp32} matmuls and convolutions run in FP32"
    # Each kernel is taken to cost alike, apart from the time that INT8 saves in its layers.
    if int8["kernels"] * (1 - share / 2) >= fp16["kernels"]:
        yield f"it takes {int8['kernels']} kernels, and FP16 {fp16['kernels']}"
    # The file of an engine also holds its kernels' code, which outweighs a small model.
    if int8_build.get("weight_bytes", 0) >= fp16_build.get("weight_bytes", 0) > 0:
        yield "its weights take no less memory than FP16's"
