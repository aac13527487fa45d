"""Exports with the default exporter, and with the other one if that gives no valid file."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from qualify.cache.keys import about_file
from qualify.candidate.artifact import Artifact, ExportError, ExportJob
from qualify.candidate.export_settings import ExportSettings, export_settings, other_settings
from qualify.candidate.part import Part, parts_of
from qualify.errors import Failure, labelled, raise_if_the_machines_fault
from qualify.evidence import Caveat
from qualify.portable.runners.onnxruntime import OnnxRuntimeRunner, session_options
from qualify.portable.runners.runner import RuntimeFault
from qualify.reference.reference import Reference

Exported = tuple[Artifact, dict[str, Part]]


@dataclass(frozen=True)
class Attempt:
    """What one exporter made. An invalid file has both a `problem` and `files`."""

    exporter: str
    problem: str = ""
    files: Exported | None = None


def export_with_fallback(reference: Reference, meanwhile: Iterator[object]) -> Exported:
    """The FP32 export and its parts. `meanwhile` is advanced while an exporter runs.

    If neither exporter makes a valid file, an invalid one is returned for the suite to reject.
    Raises `Failure` if there is no file at all.
    """
    entry = reference.entry
    settings = export_settings(entry)
    # Noted once the other exporter has succeeded, so that a warm run does not fail again first.
    note = about_file("failed export", ExportJob(reference, settings).key)
    failed_before = not entry.exporter and reference.memo.holds(note)
    if failed_before:
        first = Attempt(*reference.memo.value(note, tuple[str, str], lambda: ("", "")))
    else:
        first = attempt(reference, settings, meanwhile)
    if first.files and not first.problem:
        return first.files

    attempts = [first]
    other = None if entry.exporter else other_settings(entry, first.exporter)
    if other:
        if not failed_before:
            reference.run.progress(f"{first.exporter} gave no valid file: trying {other.exporter}")
        second = attempt(reference, other, meanwhile)
        if second.files and not second.problem:
            reference.memo.value(note, tuple[str, str], lambda: (first.exporter, first.problem))
            artifact, parts = second.files
            origin = replace(artifact.origin, fallback=f"{first.exporter}: {first.problem}")
            return replace(artifact, origin=origin), parts
        attempts.append(second)
    for each in attempts:
        if each.files:
            _tell_of_others(each, attempts, reference)
            return each.files
    raise Failure("The export failed", _explanation(attempts, reference), blocking=True)


def _tell_of_others(kept: Attempt, attempts: list[Attempt], reference: Reference) -> None:
    for other in attempts:
        if other is not kept:
            text = f"{other.exporter} gave no valid file either. {other.problem}"
            reference.run.send(Caveat("other-exporter", text, urgent=True))


def attempt(reference: Reference, settings: ExportSettings, meanwhile: Iterator[object]) -> Attempt:
    """Run one exporter, and see whether onnx.checker and onnxruntime take its files."""
    try:
        artifact = ExportJob(reference, settings).run(meanwhile)
    except ExportError as error:
        return Attempt(settings.exporter or reference.model.task.preferred_exporter, error.facts[0])
    parts = parts_of(artifact.paths, artifact.origin.layout, artifact.hashes, reference)
    problem = _invalidity(artifact, parts, reference)
    return Attempt(str(artifact.origin.exporter), problem, (artifact, parts))


def _invalidity(artifact: Artifact, parts: dict[str, Part], reference: Reference) -> str:
    """Why the files are not valid ONNX, or an empty string."""
    for part in parts.values():
        if problems := part.findings.checker_problems(artifact.hashes):
            return f"onnx.checker rejects its file: {problems[0]}"

    def load_error() -> str:
        options = session_options(threads=1, optimise=False)
        options.add_session_config_entry("session.disable_prepacking", "1")
        try:
            for part in parts.values():
                OnnxRuntimeRunner(part.path, options)
        except RuntimeFault as fault:
            raise_if_the_machines_fault(str(fault))
            return f"onnxruntime cannot load its file: {fault}"
        return ""

    return reference.memo.value(about_file(artifact.hashes, "load error"), str, load_error)


def _explanation(attempts: list[Attempt], reference: Reference) -> list[str]:
    """Each exporter's error, and what is left to try."""
    entry, facts = reference.entry, reference.facts
    lines = [("error", f"{each.exporter}: {each.problem}") for each in attempts]
    other = other_settings(entry, attempts[0].exporter)
    if facts.state:
        lines.append(("cause", facts.about_state))
    elif entry.exporter and other:
        lines.append(("fix", f"Remove {entry.where('exporter')}, and both exporters are tried."))
    elif not other:
        needs = 'opset 18, and a newer `target` or runtime = "tensorrt"'
        lines.append(("fix", f"dynamo was not tried, because its files need {needs}."))
    else:
        advice = "If another tool exports this model, qualify its file with the key `onnx`."
        lines.append(("fix", advice))
    return list(labelled(lines))
