"""The keys of signoff.json that code reads back. docs/reports.md describes them all."""

from typing import Any, NotRequired, TypedDict


class StoredRun(TypedDict):
    """One case: its worst `error`, that error's `limit`, and the `ratio` of the two."""

    group: str
    shape: dict[str, int]
    fault: str
    error: float
    ratio: float
    limit: float
    of_row: NotRequired[bool]


class StoredTest(TypedDict):
    id: str
    outcome: str
    message: str
    not_applicable: NotRequired[str]


class StoredInputs(TypedDict):
    distinct: int
    from_samples: int
    for_device: int
    rarest_fault: float
    summary: str


class StoredRejection(TypedDict):
    """A Jetson's rejection of this file, in an earlier bundle."""

    id: str
    module: str | None
    module_name: str | None
    memory_mb: int
    date: str
    reason: str


class Signoff(TypedDict, total=False):
    """A key is absent if the run did not get that far, or if an earlier release wrote the file."""

    format: int
    model: str
    family: str
    task: str
    precision: str
    samples: Any
    sample_agreement: str
    multiply_adds: Any
    advice: str
    caveat_ids: list[str]
    standing: list[str]
    by_step: list[list[float]]
    entry: Any
    git: Any
    accuracy: Any
    checkpoint: Any
    engine: str
    engine_build: Any
    date: str
    verdict: str
    reasons: list[str]
    caveats: list[str]
    urgent: list[str]
    files: dict[str, str]
    depth: str
    seed: int
    results_reused: bool
    token_budget: int
    target: Any
    untrained: list[str]
    modules: list[str]
    rejections: list[StoredRejection]
    axes: dict[str, list[int]]
    worst_error: float | None
    worst_errors: dict[str, float]
    worst_share_of_limit: float | None
    agreement: Any
    regimes: Any
    basis: dict[str, list[str]]
    shapes: list[dict[str, int]]
    unjudged: list[dict[str, int]]
    inputs: StoredInputs
    error_spread: list[list[float]]
    labels_read: dict[str, Any]
    runs: list[StoredRun]
    tests: list[StoredTest]
