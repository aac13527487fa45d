"""Finds out whether the exporter that was not used would have made a right file."""

from collections.abc import Sequence

from qualify.candidate.candidate import Candidate
from qualify.candidate.export_settings import ExportSettings, export_settings, other_settings
from qualify.candidate.fallback import attempt
from qualify.cases.case import Case
from qualify.comparison.comparator import Comparator
from qualify.errors import Failure


def about_other_exporter(comparator: Comparator, failed: Sequence[Case]) -> str:
    """One sentence on its file, for the cases that `failed`. Empty if it could not help."""
    entry, origin = comparator.entry, comparator.candidate.artifact.origin
    if entry.onnx or origin.fallback:
        return ""
    settings = other_settings(entry, origin.exporter)
    if not settings:
        return ""
    if entry.converts or not comparator.candidate.policy.exact:
        unconverted = _comparator_for(comparator, export_settings(entry))
        if entry.engine == "fp16" or _passes(unconverted, failed):
            return ""  # Rounding may be to blame, which is no exporter's doing.

    name = settings.exporter
    comparator.reference.run.progress(f"trying whether {name}'s file would pass")
    other = _comparator_for(comparator, settings)
    if not other:
        return f"{name} makes no valid file of this model."
    if not _passes(other, failed):
        return f"{name}'s file fails this case too."
    standard = list(comparator.plan.standard_cases())
    if not _passes(other, standard):
        return f"{name}'s file passes this case, but fails another."
    return (
        f"{name}'s file passes this case and the {len(standard)} standard ones. "
        f'Write exporter = "{name}" in the entry.'
    )


def _comparator_for(comparator: Comparator, settings: ExportSettings) -> Comparator | None:
    """A bench for the FP32 export with these settings, or None if that is not valid."""
    made = attempt(comparator.reference, settings, iter(()))
    if made.problem or not made.files:
        return None
    return Comparator(
        comparator.reference, Candidate(comparator.reference, *made.files), comparator.plan
    )


def _passes(comparator: Comparator | None, cases: Sequence[Case]) -> bool:
    try:
        return bool(comparator and not any(comparator.result(case).fault for case in cases))
    except Failure as failure:
        if failure.rejects:  # Its inputs or outputs are not the task's.
            return False
        raise
