"""Judges decisions over a group of cases, and records what the samples showed."""

from typing import Any

from qualify.device.decisions import Agreement, describe_call
from qualify.errors import Failure, Unjudged
from qualify.trial.predictions import predictions
from qualify.trial.trial import Outcome, Trial

MISMATCH = "mismatch"


def total(outcomes: list[Outcome]) -> Agreement:
    agreement = Agreement()
    for outcome in outcomes:
        agreement.add(outcome.measurement.agreement)
    return agreement


def require_agreement(trial: Trial, agreement: Agreement, facts: tuple[str, ...] = ()) -> None:
    least = trial.spec.limits(trial.graph.precision)["agreement"]
    if agreement.rate < least:
        title = f"Decisions agree in {agreement} ({agreement.rate:.1%}); the least is {least:.1%}"
        raise Failure(title, [*facts, *map(describe_call, agreement.flipped)], cause=MISMATCH)


def judge_samples(trial: Trial) -> None:
    outcomes = [trial.outcome(case, "samples") for case in trial.cases("samples")]
    agreement, samples = total(outcomes), trial.samples
    used = sum(len(group) for _, group in trial.sample_batches)
    truncated = sum(outcome.truncated for outcome in outcomes)
    trial.record(
        samples={
            "source": samples.source,
            "found": samples.found,
            "used": used,
            "truncated": truncated,
        }
    )
    if not used:
        trial.caveat("No real inputs were run: the task has none. Set `samples`.")
    if truncated:
        trial.caveat(f"{truncated} of {used} samples were longer than `axes` and were truncated.")
    for output, classes in agreement.classes.items():
        if len(classes) == 1:
            trial.caveat(
                f"The agreement check on {output} was weak: PyTorch picks the same class for "
                "every sample."
            )
    _record_accuracy(trial)
    if trial.graph.precision == "int8":
        _judge_int8(trial, agreement, used)
    else:
        require_agreement(trial, agreement)


def _judge_int8(trial: Trial, agreement: Agreement, used: int) -> None:
    limits = trial.spec.limits("int8")
    least, needed = limits["agreement"], limits["min_samples"]
    low, high = agreement.interval(used)
    interval = f"95% confidence interval {low:.1%} to {high:.1%}, on {used} samples"
    trial.record(
        int8={
            "rate": agreement.rate,
            "interval": [low, high],
            "samples": used,
            "least_rate": least,
            "least_samples": needed,
        }
    )
    trial.caveat(
        "INT8 is judged by decisions on samples, not by values: "
        f"{agreement.rate:.1%} agree ({interval})."
    )
    if used >= needed or (used and high < least):
        advice = "Quantise statically with calibration, spare the sensitive layers, or use FP16."
        require_agreement(trial, agreement, (interval, advice))
    if used < needed or not agreement.total:
        title = f"INT8 needs decisions on at least {needed} real samples, and there are {used}"
        raise Unjudged(title, [f"Give more in {trial.spec.where('samples')}."])
    if low < least:
        trial.caveat(f"The INT8 interval reaches below {least:.0%}. More samples would narrow it.")


def _record_accuracy(trial: Trial) -> None:
    facts, name = trial.reference.facts, next(iter(trial.rules))
    rule, correct, labelled = trial.rules[name], {"pytorch": 0, "onnx": 0}, 0
    given = {sample.label for sample in trial.samples.used if sample.label is not None}
    if not given:
        return
    if rule.decision != "ctc" and (rule.decision != "argmax" or len(facts.outputs[name].axes) != 2):
        trial.caveat("The samples' labels were not used: this task picks no single class.")
        return
    known = {label.casefold(): label for label in facts.labels}

    def meaning(label: str) -> Any:
        if rule.decision == "ctc":
            return label
        number = label.removesuffix(".0")  # As a spreadsheet may write it.
        if label.casefold() not in known and number.isdecimal():
            return facts.labels[int(number)] if int(number) < len(facts.labels) else number
        return known.get(label.casefold(), label)

    strangers = sorted(label for label in given if meaning(label) not in facts.labels)
    if strangers and known and rule.decision == "argmax":
        trial.caveat(f"Labels that the model lacks count as wrong: {', '.join(strangers[:5])}.")
    for case, samples in trial.sample_batches:
        run = trial.outcome(case, "samples").run or trial.run(case)
        labelled += sum(sample.label is not None for sample in samples)
        for side, outputs in (("pytorch", run.expectation.outputs), ("onnx", run.actual)):
            decided = predictions(facts, {name: rule}, outputs, run.expectation.valid)
            correct[side] += sum(
                str(decision).casefold() == str(meaning(sample.label)).casefold()
                for decision, sample in zip(decided, samples)
                if sample.label is not None
            )
    if labelled:
        trial.record(
            accuracy={side: n / labelled for side, n in correct.items()} | {"labelled": labelled}
        )
