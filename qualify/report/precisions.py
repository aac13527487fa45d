"""What tells a model's precisions apart: one table, and whether INT8 is worth having."""

from collections.abc import Iterator

from qualify.portable.judge.policy import POLICIES
from qualify.report import scores
from qualify.report.device_results import DeviceResult
from qualify.report.stored import Signoff

HEADINGS = ("precision", "verdict", "accuracy", "agreement", "kernels", "engine", "latency")
KERNELS = "Kernel counts are evidence of speed, not a measure of it."
NOTE = f"Agreement is on the samples. {KERNELS}"
_LEAST_SHARE = 0.5  # INT8 at best halves a product's time, so less could save only a quarter.


def families(signoffs: list[Signoff]) -> dict[str, list[Signoff]]:
    """The models that come from one entry with several precisions, the widest first."""
    found: dict[str, list[Signoff]] = {}
    for signoff in sorted(signoffs, key=lambda s: list(POLICIES).index(_precision(s))):
        if "family" in signoff:
            found.setdefault(signoff["family"], []).append(signoff)
    return found


def _precision(signoff: Signoff) -> str:
    return str(dict(signoff.get("entry", ())).get("precision", "fp32"))


def cells(signoff: Signoff, replays: list[DeviceResult]) -> tuple[str, ...]:
    """The row under `HEADINGS`. `replays` are the last results of this very bundle."""
    built = signoff.get("engine_build") or {}
    latencies = [
        f"{own.report['latency_ms']['p50']:.3g} ms on {own.module or own.report['provider']}"
        for own in replays
        if own.report.get("latency_ms")
    ]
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
    """A warning where their runs were not on the same samples and checkpoint."""
    bases = {
        (s["samples"]["used"], s["samples"].get("sha256"), s["checkpoint"]["content_hash"])
        for s in family
        if "samples" in s
    }
    return "These are not from the same samples and checkpoint. Run them again." * (len(bases) > 1)


def against_int8(signoff: Signoff) -> str:
    """Why FP16 is the better choice, or nothing."""
    reasons = list(_shortcomings(signoff)) if signoff.get("precision") == "int8" else []
    advice = 'Use precision = "fp16", unless a replay of both shows otherwise.'
    return f"INT8 is not worth it here: {'; '.join(reasons)}. {advice}" if reasons else ""


def _shortcomings(signoff: Signoff) -> Iterator[str]:
    shares = (signoff.get("multiply_adds") or {}).get("shares")
    share, ours = shares.get("int8", 0) if shares else 1, signoff.get("engine_build") or {}
    if share < _LEAST_SHARE:
        yield f"only {share:.0%} of the multiply-adds are in INT8"
    half = ours.get("in_fp16") or {}
    if not (ours.get("plan") and half.get("plan")):
        return
    plan, other = ours["plan"], half["plan"]
    if plan["fused_attentions"] < other["fused_attentions"]:
        yield "it fuses fewer attentions than FP16"
    if (full := plan["products"].get("fp32", 0)) > other["products"].get("fp32", 0):
        yield f"{full} products run in FP32"
    # Each kernel is taken to cost alike, apart from the time that INT8 saves in its products.
    if plan["kernels"] * (1 - share / 2) >= other["kernels"]:
        yield f"it takes {plan['kernels']} kernels, and FP16 {other['kernels']}"
    # The file of an engine also holds its kernels' code, which outweighs a small model.
    if ours.get("weight_bytes", 0) >= half.get("weight_bytes", 0) > 0:
        yield "its weights take no less memory than FP16's"
