"""The metrics of a bundle in words: the file's on the host, and the engine's on the device."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from qualify.errors import Unjudged
from qualify.metrics import built_in
from qualify.metrics._metric import Metric, shown
from qualify.metrics._metric import heading as heading
from qualify.metrics._own import own_metric
from qualify.metrics._texts import normalised
from qualify.portable.files import read_answers
from qualify.report.device_results import results_for_bundle


def figures(signoff: Any) -> list[Any]:
    """The sign-off's metrics. The one that the entry gates on comes first."""
    if "metrics" not in signoff and signoff.get("accuracy"):
        return [{"name": "accuracy", "title": "accuracy", "is_share": True} | signoff["accuracy"]]
    return list(signoff.get("metrics", ()))


def value(figure: Any, side: str = "onnx") -> str:
    return shown(figure[side], figure["is_share"])


def headline(signoff: Any) -> str:
    """The first metric, for a column that is headed "accuracy"."""
    for figure in figures(signoff):
        name = "" if figure["name"] == "accuracy" else f"{figure['title']} "
        return f"{name}{value(figure)} of {figure['labelled']:,}"
    return "-"


def host_lines(signoff: Any) -> Iterator[str]:
    for figure in figures(signoff):
        both = f"{value(figure)} (PyTorch {value(figure, 'pytorch')})"
        yield f"{figure['title']} {both} on {figure['labelled']} labelled samples"


def engine_lines(bundle: Path, signoff: Any) -> Iterator[str]:
    """Each device's figures on the bundle's labelled samples, beside the file's on the same."""
    for result in results_for_bundle(bundle, signoff):
        answers = result.report.get("answers") or {}
        yield from _engine_lines(bundle, signoff, answers, result.module or "the device")


def _engine_lines(bundle: Path, signoff: Any, answers: dict[str, Any], where: str) -> Iterator[str]:
    if not answers:
        return
    labels = read_answers(bundle, signoff, "labels") or {}
    host_scores = read_answers(bundle, signoff, "marks") or {}
    for figure in figures(signoff):
        host_signoff = host_scores.get(figure["name"], {})
        ids = sorted(answers.keys() & labels.keys() & host_signoff.keys())
        try:
            normaliser = read_answers(bundle, signoff, "normaliser")
            metric = normalised(_metric(figure, signoff), normaliser)
            decoded = _decoded(bundle, signoff, answers)
            on_device = [metric.score_sample(labels[key], decoded[key]) for key in ids]
            sides = [
                metric.figure(side)
                for side in (on_device, [host_signoff[key][1] for key in ids])
                if ids
            ]
        except (ImportError, Unjudged):
            needs = "the project's module" if figure["name"] == "own" else "the extra [metrics]"
            yield f"{figure['title']} on {where} cannot be worked out without {needs}"
            continue
        if sides:
            there, here = (shown(side, metric.is_share) for side in sides)
            count = f"{len(ids)} saved samples"
            yield f"{figure['title']} on {where}: {there} on {count} (on the host {here})"


def _metric(figure: Any, signoff: Any) -> Metric:
    if figure["name"] != "own":
        return built_in()[figure["name"]]
    name = signoff["entry"]["metric"]
    place = Path(*name.partition(":")[0].split("."))
    # A bundle may name any module, so only one of the project at hand is run.
    if not (place.with_suffix(".py").is_file() or (place / "__init__.py").is_file()):
        raise ImportError(name)
    return own_metric(name, figure["key"], Path.cwd())


def _decoded(bundle: Path, signoff: Any, answers: dict[str, Any]) -> dict[str, Any]:
    """The device's answers. A decoder's come back as tokens, and are turned into text here."""
    if not signoff["replay"]["script"]["decoding"]:
        return answers
    from tokenizers import Tokenizer

    if not (file := bundle / "model/tokenizer.json").is_file():
        raise ImportError(file)
    tokenizer = Tokenizer.from_file(str(file))
    return {key: tokenizer.decode(tokens).strip() for key, tokens in answers.items()}
