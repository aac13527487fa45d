"""Everything that a run can learn about a model, as a closed set of frozen records.

Tests and fixtures write no report. They send these records, as JSON, to pytest's controlling
process, which collects them as one model's `Evidence`. The verdict and every report are drawn from
that alone. `Record` lists the classes that can be sent, and the others are parts of those.
"""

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
MOST_DRAWN = 4  # How many pictures the report's page draws.


@dataclass(frozen=True)
class Caveat:
    """Something that the person who signs should know. It does not change the verdict."""

    id: str  # Its entry in docs/caveats.md.
    text: str
    urgent: bool = False  # Shown even beside a failure.
    standing: bool = False  # It holds for every run of this kind, and is listed separately.


@dataclass(frozen=True)
class Gap:
    """A reason why the run cannot sign off."""

    text: str


@dataclass(frozen=True)
class TestOutcome:
    """The setup, call or teardown of one test.

    A test that is expected has an outcome, even if it never starts.
    """

    id: str
    outcome: str = "unfinished"
    message: str = ""
    seconds: float = 0.0
    told_before: bool = False  # An earlier test gave the same cause.
    started: bool = True
    torn_down: bool = False


@dataclass(frozen=True)
class Source:
    """The checkpoint that PyTorch loaded: its name in the entry, its revision and its hash."""

    name: str
    revision: str
    content_hash: str


@dataclass(frozen=True)
class Untrained:
    """The weights that the checkpoint lacks, which were filled with seeded random numbers."""

    weights: list[str]


@dataclass(frozen=True)
class KeptInHigherPrecision:
    """A part of the graph that a conversion kept in FP32 or FP16, and the reason."""

    part: str
    why: str
    precision: str = "fp32"


@dataclass(frozen=True)
class Origin:
    """Where a file came from: the user, an exporter, or an exporter and then a conversion."""

    supplied: str | None = None  # The name of the user's own file.
    exporter: str | None = None
    cached: bool = False
    traced_shape: Shape = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # How the model was rewritten for its export.
    fallback: str | None = None  # Why the default exporter's file was not used.
    calibration: str | None = None
    spared: list[KeptInHigherPrecision] = field(default_factory=list)
    layout: list[str] = field(default_factory=list)  # The exported file that serves each call.


@dataclass(frozen=True)
class FileUnderTest:
    """The ONNX file that is judged, and the libraries and the machine that judged it."""

    hashes: dict[str, str]  # By name in the bundle's model/ folder.
    sources: dict[str, str]  # Name in the bundle's model/ folder -> where it is on this machine.
    entry: str  # The entry's keys, as `Entry.as_written` gives them.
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
    runner: str  # How the host runs the file, in words.
    plan: ReplayPlan
    # Each output's rule for the graph with its Q/DQ pairs taken out.
    without_qdq: dict[str, Rule] = field(default_factory=dict)

    @property
    def judges_every_row(self) -> bool:
        """Whether one wrong row fails the file.

        It does not where quantisation cannot be taken out. Only the rate of wrong rows counts then.
        """
        return not any(
            rule.policy.quantised for rule in (self.without_qdq or self.plan.rules).values()
        )

    def unmet_requirements(self, results: Sequence[Result]) -> Iterator[UnmetRequirement]:
        """Yield the requirements that the results miss when they are taken together.

        For a quantised file, one that rejects also says whether the graph or its rounding is at
        fault. The graph is judged first, with its Q/DQ pairs taken out.
        """
        graph_rules = {
            name: rule for name, rule in self.without_qdq.items() if not rule.policy.quantised
        }
        graph_results = []
        if graph_rules:
            graph_results = [replace(result, deviations=result.without_qdq) for result in results]
        of_graph = unmet_requirements(graph_results, graph_rules, 0)
        faults = [unmet for unmet in of_graph if unmet.requirement.rejects]
        if faults:
            notes = ["The graph is wrong: that is so with its Q/DQ pairs taken out."]
        else:
            faults = list(unmet_requirements(results, self.plan.rules, self.plan.samples))
            graph_was_judged = bool(graph_rules) and graph_rules == self.without_qdq
            notes = self._about_rounding(results, graph_was_judged)
        for unmet in faults:
            facts = list(unmet.facts)
            if unmet.requirement.rejects:
                facts += notes
            yield unmet._replace(facts=facts)

    def _about_rounding(self, results: Sequence[Result], graph_was_judged: bool) -> list[str]:
        """Return the advice for a quantised file that misses a requirement, perhaps by rounding."""
        if not any(rule.policy.quantised for rule in self.plan.rules.values()):
            return []
        fix = "name the sensitive layers in `keep_fp32`, calibrate on more such inputs, or use FP16"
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
    """How many samples a file or folder held, and how many of them were used."""

    source: str
    found: int
    used: int
    truncated: int  # They were cut to fit `axes`.
    columns: dict[str, str] = field(default_factory=dict)
    skipped: int = 0  # Rows without an input, or files of other kinds.
    sha256: str = ""


@dataclass(frozen=True)
class Texts:
    """How the file's greedy texts for the samples compare with PyTorch's."""

    total: int
    same: int
    tied: (
        int  # Texts that differ from a place where PyTorch's two best tokens are too close to call.
    )


@dataclass(frozen=True)
class BundleFile:
    """A file for the bundle. Its bytes are sent beside this record."""

    name: str


@dataclass(frozen=True)
class Loss:
    """A class or a sample on which the file does worse, with each side's figure for it."""

    name: str  # The class, or the sample's file and row.
    caption: str
    pytorch: float
    onnx: float


@dataclass(frozen=True)
class Figure:
    """One metric on the labelled samples, for PyTorch and for the file."""

    name: str
    title: str
    pytorch: float
    onnx: float
    labelled: int  # How many samples have a label.
    rows: str  # A hash of which samples those are.
    is_share: bool  # It is shown as a percentage.
    key: str  # The key of its gate in models.toml, such as "max_wer".
    bound: float | None  # What the entry writes for that key.
    classes: list[Loss]
    samples: list[Loss]


@dataclass(frozen=True)
class Figures:
    """Every metric that was computed on the labelled samples."""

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
    """The answers for all the samples, with what a later release needs to use as a baseline."""

    rows: list[Answer]
    # By metric and then by sample: the hash of the sample's label, and the file's score.
    marks: dict[str, dict[str, list[Any]]]
    labels: dict[str, Any]  # The labels of the samples that the bundle may hold.
    # The settings of Whisper's text normaliser, if the texts went through it.
    normaliser: dict[str, Any] | None = None


@dataclass(frozen=True)
class AgainstBaseline:
    """One metric, for an earlier release and for this one, on the samples that both have."""

    title: str  # The metric's title.
    is_share: bool
    folder: str  # This field and the next two describe the earlier bundle.
    model: str
    date: str
    samples: int
    before: float
    now: float
    chance: float  # The probability that an equally good model would fall this far.


@dataclass(frozen=True)
class LayerPeak:
    """The largest magnitude in one layer's FP16 tensors, and the node that reaches it."""

    layer: str
    node: str
    peak: float


@dataclass(frozen=True)
class Headroom:
    """How near the file's FP16 tensors come to overflowing."""

    headroom: float  # How many times larger the values could grow.
    peak: float  # The largest magnitude, which `node` reaches.
    node: str
    layers: list[LayerPeak]
    mask_overflows: int  # Tensors that harmlessly become -inf where a mask is added.
    first_harm: str  # The first overflow or NaN, in words. Empty if there is none.
    cases: int  # How many batches were measured.


@dataclass(frozen=True)
class WorkShares:
    """Each precision's share of the multiply-adds at one shape, in all and in each layer."""

    shape: Shape
    shares: dict[str, float]
    layers: dict[str, dict[str, float]]
    file_bytes: int


@dataclass(frozen=True)
class Box:
    """One object's box, to be drawn on a picture."""

    corners: list[float]  # As shares of the picture's sides.
    label: str
    score: float | None  # None for a box that is a label.
    degrees: float = 0.0  # How far an oriented box is turned.


@dataclass(frozen=True)
class Overlay:
    """What is drawn over a picture: one side's predictions, or the labels."""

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
    """How the samples' labels were understood, with a few for the user to check."""

    summary: str
    shown: list[ShownLabel]


@dataclass(frozen=True)
class CompiledPlan:
    """What the builder's log tells of the kernels that it chose."""

    kernels: int
    # How many matrix multiplications and convolutions each precision has, outside attention.
    products: dict[str, int]
    fused_attentions: int


@dataclass(frozen=True)
class Refusal:
    """Why the builder made no engine, and where in the model the cause is, if that is known."""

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
    attentions: int = 0  # How many attention blocks the graph has.
    left_out: list[str] = field(default_factory=list)  # What was cut out so that the rest builds.
    refusal: Refusal | None = None
    # For an INT8 file, a second build with FP16 in place of its Q/DQ pairs.
    in_fp16: "EngineBuild | None" = None
    profile_warnings: list[str] = field(default_factory=list)  # A corner cannot be run.
    # The GPU memory that it planned for the profile's largest shape, or 0 if its log does not say.
    weight_bytes: int = 0
    activation_bytes: int = 0

    @property
    def has_memory_figures(self) -> bool:
        """Whether `weight_bytes` and `activation_bytes` are known, for the whole file."""
        is_whole = bool(self.engine_bytes) and not self.left_out
        return is_whole and bool(self.weight_bytes or self.activation_bytes)


@dataclass(frozen=True)
class TargetCheck:
    """What one check found against the entry's JetPack target, such as a missing operator."""

    check: str
    findings: list[Finding]


@dataclass(frozen=True)
class Reused:
    """Says that some of onnxruntime's results came from the cache of an earlier run."""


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
    """All the records of one model, in the order of their arrival."""

    records: tuple[Record, ...]

    def all(self, kind: type[R]) -> list[R]:
        return [record for record in self.records if isinstance(record, kind)]

    def last(self, kind: type[R]) -> R | None:
        records = self.all(kind)
        return records[-1] if records else None

    @property
    def results(self) -> list[Result]:
        """The last result of each case."""
        return list({result.id: result for result in self.all(Result)}.values())

    @property
    def tests(self) -> list[TestOutcome]:
        """One outcome for each test, in which its phases are merged."""
        phases: dict[str, list[TestOutcome]] = {}
        for phase in self.all(TestOutcome):
            phases.setdefault(phase.id, []).append(phase)
        return [_worst(test) for test in phases.values()]


def _worst(phases: list[TestOutcome]) -> TestOutcome:
    """Merge a test's phases into one outcome. Of equally bad ones, a new cause comes first."""
    worst = max(phases, key=lambda phase: (_SEVERITY.index(phase.outcome), not phase.told_before))
    return replace(
        worst,
        seconds=sum(phase.seconds for phase in phases),
        started=any(phase.started for phase in phases),
        torn_down=any(phase.torn_down for phase in phases),
    )
