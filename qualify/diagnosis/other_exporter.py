"""Finds out whether the exporter that was not used would have made a right file."""

from collections.abc import Sequence

from qualify.bench.bench import Bench
from qualify.candidate.candidate import Candidate
from qualify.candidate.export_settings import ExportSettings, export_settings, other_settings
from qualify.candidate.fallback import attempt
from qualify.cases.case import Case
from qualify.errors import Failure


def about_other_exporter(bench: Bench, failed: Sequence[Case]) -> str:
    """One sentence on its file, for the cases that `failed`. Empty if it could not help."""
    entry, origin = bench.entry, bench.candidate.artifact.origin
    if entry.onnx or origin.fallback:
        return ""
    settings = other_settings(entry, origin.exporter)
    if not settings:
        return ""
    if entry.converts or not bench.candidate.policy.exact:
        unconverted = _bench_for(bench, export_settings(entry))
        if entry.engine == "fp16" or _passes(unconverted, failed):
            return ""  # Rounding may be to blame, which is no exporter's doing.

    name = settings.exporter
    bench.reference.run.progress(f"trying whether {name}'s file would pass")
    other = _bench_for(bench, settings)
    if not other:
        return f"{name} makes no valid file of this model."
    if not _passes(other, failed):
        return f"{name}'s file fails this case too."
    standard = list(bench.plan.standard_cases())
    if not _passes(other, standard):
        return f"{name}'s file passes this case, but fails another."
    return (
        f"{name}'s file passes this case and the {len(standard)} standard ones. "
        f'Write exporter = "{name}" in the entry.'
    )


def _bench_for(bench: Bench, settings: ExportSettings) -> Bench | None:
    """A bench for the FP32 export with these settings, or None if that is not valid."""
    made = attempt(bench.reference, settings, iter(()))
    if made.problem or not made.files:
        return None
    return Bench(bench.reference, Candidate(bench.reference, *made.files), bench.plan)


def _passes(bench: Bench | None, cases: Sequence[Case]) -> bool:
    try:
        return bool(bench and not any(bench.result(case).fault for case in cases))
    except Failure as failure:
        if failure.rejects:  # Its inputs or outputs are not the task's.
            return False
        raise
