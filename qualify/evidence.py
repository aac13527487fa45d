"""Private. Everything that a run can learn about a model: a closed set of frozen records."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from qualify.graph.outline import Finding, Footprint
from qualify.portable.arrays import Shape
from qualify.portable.judge.policy import Policy
from qualify.portable.judge.pooled import unmet_requirements
from qualify.portable.judge.result import Result
from qualify.portable.judge.rule import Rule
from qualify.portable.judge.verdict import UnmetRequirement
from qualify.portable.replay.plan import ReplayPlan, SavedCase
from qualify.regimes.partition import Regimes

# A test's outcome only ever moves up this list.
_SEVERITY = ("unfinished", "passed", "not-applicable", "skipped", "error", "failure")
MOST_DRAWN = 4  # Pictures on a page.


@dataclass(frozen=True)
class Caveat:
    id: str  # Its entry in docs/caveats.md.
    text: str
    urgent: bool = False  # Shown even beside a failure.
    standing: bool = False  # It holds for every run of this kind, and is told apart.


@dataclass(frozen=True)
class Gap:
    """A reason why the run cannot sign off."""

    text: str


@dataclass(frozen=True)
class TestOutcome:
    """One phase of a test. A test that is expected has an outcome, even if it never starts."""

    id: str
    outcome: str = "unfinished"
    message: str = ""
    seconds: float = 0.0
    told_before: bool = False  # An earlier test gave the same cause.
    started: bool = True
    torn_down: bool = False


@dataclass(frozen=True)
class Source:
    name: str
    revision: str
    content_hash: str


@dataclass(frozen=True)
class Untrained:
    weights: list[str]


@dataclass(frozen=True)
class KeptInHigherPrecision:
    """A part that a conversion left in a higher precision."""

    part: str
    why: str
    precision: str = "fp32"


@dataclass(frozen=True)
class Origin:
    """Where a file came from."""

    supplied: str | None = None
    exporter: str | None = None
    cached: bool = False
    traced_shape: Shape = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # How the model was rewritten for its export.
    fallback: str | None = None  # Why the default exporter's file was not used.
    calibration: str | None = None
    spared: list[KeptInHigherPrecision] = field(default_factory=list)
    layout: list[str] = field(default_factory=list)  # Of an export: the part for each call.


@dataclass(frozen=True)
class FileUnderTest:
    hashes: dict[str, str]
    sources: dict[str, str]  # Name in the bundle's model/ folder -> where it is on this machine.
    entry: str
    origin: Origin
    opset: int
    ir_version: int
    policy: Policy
    versions: dict[str, str]
    machine: dict[str, str]


@dataclass(frozen=True)
class Criteria:
    """What the file is held to, on the host and on the device."""

    axes: dict[str, tuple[int, int]]
    runner: str
    plan: ReplayPlan
    unrounded: dict[str, Rule] = field(default_factory=dict)  # Without the file's Q/DQ pairs.

    @property
    def judges_every_row(self) -> bool:
        """Whether one wrong row fails the file. Rounding that cannot be taken out gets a rate."""
        return not any(
            rule.policy.quantised for rule in (self.unrounded or self.plan.rules).values()
        )

    def unmet_requirements(self, results: Sequence[Result]) -> Iterator[UnmetRequirement]:
        """Of these results together. For INT8, each blames the graph or its rounding."""
        exact = {name: rule for name, rule in self.unrounded.items() if not rule.policy.quantised}
        bare = [replace(result, deviations=result.unrounded) for result in results if exact]
        faults = [
            found for found in unmet_requirements(bare, exact, 0) if found.requirement.rejects
        ]
        notes = ["The graph is wrong: that is so with its Q/DQ pairs taken out."]
        if not faults:
            faults = list(unmet_requirements(results, self.plan.rules, self.plan.samples))
            notes = self._about_rounding(results, bool(exact) and exact == self.unrounded)
        for found in faults:
            yield found._replace(facts=[*found.facts, *notes * found.requirement.rejects])

    def _about_rounding(self, results: Sequence[Result], graph_was_judged: bool) -> list[str]:
        if not any(rule.policy.quantised for rule in self.plan.rules.values()):
            return []
        fix = "spare the sensitive layers, calibrate on more such inputs, or use FP16"
        if not graph_was_judged:
            return [f"Qualify the FP32 file to tell graph from rounding. If it passes, {fix}."]
        if any(result.graph_is_wrong for result in results):
            return []
        return [
            "The graph is right without its Q/DQ pairs, so its rounding is too coarse.",
            f"To mend that, {fix}.",
        ]


@dataclass(frozen=True)
class OneWayBranch:
    """A branch on values in the user's own code, which no generated input turned."""

    place: str


@dataclass(frozen=True)
class RequiredPath:
    """The smallest shape of a path through the model. A case of that shape must be judged."""

    shape: Shape
    too_large: bool  # qualify does not run it by itself.


@dataclass(frozen=True)
class SampleCount:
    source: str
    found: int
    used: int
    truncated: int
    columns: dict[str, str] = field(default_factory=dict)
    skipped: int = 0
    sha256: str = ""


@dataclass(frozen=True)
class Texts:
    """How the file's greedy texts for the samples compare with PyTorch's."""

    total: int
    same: int
    tied: int  # They part where PyTorch's two tokens are too close to call.


@dataclass(frozen=True)
class BundleFile:
    """It comes with its bytes."""

    name: str


@dataclass(frozen=True)
class Loss:
    """A class, or a sample by its file and row, on which the file does worse."""

    name: str
    caption: str
    pytorch: float
    onnx: float


@dataclass(frozen=True)
class Figure:
    """One metric on the labelled samples."""

    name: str
    title: str
    pytorch: float
    onnx: float
    labelled: int
    rows: str  # A hash of which samples those are.
    is_share: bool
    key: str
    bound: float | None  # The entry's gate.
    classes: list[Loss]
    samples: list[Loss]


@dataclass(frozen=True)
class Figures:
    metrics: list[Figure]


@dataclass(frozen=True)
class Answer:
    """What each side decides for one sample."""

    id: str  # A hash of its content.
    sample: str
    label: str | None
    pytorch: str
    onnx: str
    onnx_class: int | None  # Classes may be renamed between releases.
    label_is_number: bool
    place: str  # Its file and row.


@dataclass(frozen=True)
class Answers:
    rows: list[Answer]
    marks: dict[str, dict[str, list[Any]]]  # Metric -> sample -> its label's hash, the file's mark.
    labels: dict[str, Any]  # Of the samples that the bundle may hold.
    normaliser: dict[str, Any] | None = None  # The settings of Whisper's, if texts went through it.


@dataclass(frozen=True)
class AgainstBaseline:
    title: str  # The metric's.
    is_share: bool
    folder: str
    model: str
    date: str
    samples: int
    before: float
    now: float
    chance: float  # That an equally good model would fall this far.


@dataclass(frozen=True)
class LayerPeak:
    layer: str
    node: str
    peak: float


@dataclass(frozen=True)
class Headroom:
    headroom: float
    peak: float
    node: str
    layers: list[LayerPeak]
    mask_overflows: int
    first_harm: str
    cases: int


@dataclass(frozen=True)
class WorkShares:
    """Each precision's share of the multiply-adds at one shape, in all and in each layer."""

    shape: Shape
    shares: dict[str, float]
    layers: dict[str, dict[str, float]]
    file_bytes: int


@dataclass(frozen=True)
class Box:
    corners: list[float]  # As shares of the picture's sides.
    label: str
    score: float | None  # A label has none.
    degrees: float = 0.0  # Of an oriented box's turn.


@dataclass(frozen=True)
class Overlay:
    """What one side makes of a picture."""

    boxes: list[Box]
    mask: str  # A data URI.
    joints: list[list[float]] = field(default_factory=list)  # Each is an x and a y, as shares.


@dataclass(frozen=True)
class ShownRow:
    """One row of a case, as the page shows it."""

    case: str
    row: int
    text: str
    picture: str = ""  # A data URI.
    size: tuple[int, int] = (0, 0)
    sides: list[Overlay] = field(default_factory=list)  # PyTorch's and the file's.
    difference: float = 0.0  # How far apart those are. The page draws the rows that differ most.


@dataclass(frozen=True)
class ShownLabel:
    """One sample with its label, in words or drawn on its picture."""

    text: str
    label: str = ""
    picture: str = ""  # A data URI.
    size: tuple[int, int] = (0, 0)
    overlay: Overlay | None = None


@dataclass(frozen=True)
class LabelsRead:
    summary: str
    shown: list[ShownLabel]


@dataclass(frozen=True)
class CompiledPlan:
    kernels: int
    products: dict[str, int]  # Matrix products and convolutions by precision, attention apart.
    fused_attentions: int


@dataclass(frozen=True)
class Refusal:
    node: str
    module: str
    reason: str
    advice: str
    file: str = ""


@dataclass(frozen=True)
class EngineBuild:
    """What NVIDIA's builder made of the file on the host."""

    builder: str
    gpu: str
    engine_bytes: int = 0
    plan: CompiledPlan | None = None
    attentions: int = 0  # In the graph.
    left_out: list[str] = field(default_factory=list)
    refusal: Refusal | None = None
    in_fp16: "EngineBuild | None" = None  # Of an INT8 file: the same with FP16 for its pairs.
    profile_warnings: list[str] = field(default_factory=list)  # A corner cannot be run.
    # The GPU memory that it planned for the profile's largest shape, or 0 if its log does not say.
    weight_bytes: int = 0
    activation_bytes: int = 0

    @property
    def has_memory_figures(self) -> bool:
        """Whether the two figures are known, and are those of the whole file."""
        is_whole = bool(self.engine_bytes) and not self.left_out
        return is_whole and bool(self.weight_bytes or self.activation_bytes)


@dataclass(frozen=True)
class TargetCheck:
    check: str
    findings: list[Finding]


@dataclass(frozen=True)
class Reused:
    """Some of onnxruntime's results were those of an earlier run."""


Record = (
    AgainstBaseline
    | BundleFile
    | Figures
    | LabelsRead
    | Answers
    | Caveat
    | ShownRow
    | EngineBuild
    | FileUnderTest
    | Footprint
    | WorkShares
    | Gap
    | Headroom
    | OneWayBranch
    | Regimes
    | RequiredPath
    | Result
    | Reused
    | SampleCount
    | SavedCase
    | Source
    | TargetCheck
    | Criteria
    | TestOutcome
    | Texts
    | Untrained
)
R = TypeVar("R", bound=Record)


@dataclass(frozen=True)
class Evidence:
    records: tuple[Record, ...]

    def all(self, kind: type[R]) -> list[R]:
        return [record for record in self.records if isinstance(record, kind)]

    def last(self, kind: type[R]) -> R | None:
        return next(reversed(self.all(kind)), None)

    @property
    def results(self) -> list[Result]:
        """One for each case."""
        return list({result.id: result for result in self.all(Result)}.values())

    @property
    def tests(self) -> list[TestOutcome]:
        """One for each test: its worst phase."""
        phases: dict[str, list[TestOutcome]] = {}
        for phase in self.all(TestOutcome):
            phases.setdefault(phase.id, []).append(phase)
        return [_worst(test) for test in phases.values()]


def _worst(phases: list[TestOutcome]) -> TestOutcome:
    worst = max(phases, key=lambda phase: (_SEVERITY.index(phase.outcome), not phase.told_before))
    return replace(
        worst,
        seconds=sum(phase.seconds for phase in phases),
        started=any(phase.started for phase in phases),
        torn_down=any(phase.torn_down for phase in phases),
    )
