"""The trained model, and what is learnt from it. The manual lists what is public."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from qualify.cases.space import TOKEN_BUDGET, Space
from qualify.config.entry import Entry
from qualify.config.samples import Samples
from qualify.errors import Unjudged
from qualify.evidence import Caveat, Source, Untrained
from qualify.portable.arrays import Shape
from qualify.reference import weights
from qualify.reference.checkpoint import resolve
from qualify.reference.facts import Facts, learn
from qualify.reference.gates import check_gates
from qualify.reference.loading import load
from qualify.reference.model import Model
from qualify.reference.placement import Placement
from qualify.reference.quiet import quiet
from qualify.reference.refusals import first_refusal
from qualify.reference.runs import Runs
from qualify.reference.samples import SampleSets, read_files, sample_sets
from qualify.run import Run, computed_once


class Reference:
    def __init__(self, entry: Entry, run: Run) -> None:
        self._files = read_files(entry)  # A bad one is told of before any model loads.
        for key, samples in self._files.items():
            run.progress(f"{key}: {samples}")
        check_gates(entry, found := resolve(entry, run))
        self.entry, self.run, self.model = entry, run, Model(entry, found, run)
        self.memo = self.model.memo
        if found.caveat:
            run.caveat("checkpoint", found.caveat)
        run.send(Source(entry.checkpoint, found.commit or found.digest, found.digest))

    @property
    def repeat_error(self) -> float:
        """How far two runs on one batch differ."""
        return self.facts.repeat_error

    def assert_state_is_declared(self) -> None:
        if self.facts.state:
            text = self.facts.about_state
            raise Unjudged("Only a first call can be compared", [text[0].upper() + text[1:]])

    def save_processor(self, folder: Path) -> None:
        self.model.task.save_processor(folder)

    def text_of(self, rows: list[list[int]]) -> list[str]:
        """What a decoder's tokens spell."""
        return self.memo.value(
            ["text", rows], list[str], lambda: [*map(self.model.task.text_of, rows)]
        )

    def missing_weights(self) -> list[str]:
        """Those that inference uses and the checkpoint lacks, apart from the `untrained` ones."""
        seeded = self.seeded_weights
        self.run.send(Untrained(seeded))
        if seeded:
            text = (
                f"Untrained weights were seeded: {', '.join(seeded)}. This tests the export, but "
                "its predictions mean nothing; pass a trained model with --checkpoint."
            )
            self.run.send(Caveat("untrained", text, urgent=True))
        return [name for name in self._missing if name not in seeded]

    def unused_weights(self) -> list[str]:
        """Those that the model's own layers leave out, apart from the `unused` ones."""

        def compute() -> list[str]:
            with quiet():
                return weights.unused_weights(self.model.task, self.model.module)

        unused = self.memo.value("unused weights", list[str], compute)
        named = _matching(unused, self.entry.unused)
        return [name for name in unused if name not in named]

    @property
    def seeded_weights(self) -> list[str]:
        return _matching(self._missing, self.entry.untrained)

    @computed_once
    def _missing(self) -> list[str]:
        def compute() -> list[str]:
            model = self.model
            reseeded = load(self.entry, model.checkpoint, seed=1)[1]
            return weights.missing_weights(model.task, model.module, reseeded, model.forward)

        return self.memo.value("missing weights", list[str], compute)

    @computed_once
    def facts(self) -> Facts:
        def compute() -> Facts:
            model = self.model
            try:
                with quiet():
                    return learn(model.task, model.module, model.forward)
            except Unjudged as refusal:
                if refusal.cause != "axes":
                    raise
                raise first_refusal(refusal, self.entry, Space.of(model.task), model.runs) from None

        return self.memo.value("facts", Facts, compute)

    @property
    def space(self) -> Space:
        return self.facts.space

    @computed_once
    def placement(self) -> Placement:
        return Placement(self.model)

    @computed_once
    def runs(self) -> Runs:
        return Runs(self.model, self.facts)

    @property
    def samples(self) -> Samples:
        """The real inputs that judge the file."""
        return self._sets.judging

    @property
    def calibration(self) -> Samples:
        return self._sets.calibrating

    @property
    def samples_in_a_batch(self) -> int:
        """Where padding changes a row, a labelled sample runs alone, as its users would run it."""
        facts, first = self.facts, next(iter(self.facts.outputs.values()))
        is_padded = facts.space.row_axes and not (facts.rows_independent or facts.space.is_loop)
        alone = self.samples.has_labels and is_padded and first.decision.name != "ranking"
        alone = alone or facts.runs_samples_alone
        alone = alone or any(name in facts.space.axes for name in self.entry.unpadded_axes)
        return 1 if alone else facts.space.rows_of_samples(TOKEN_BUDGET)

    @property
    def typical_shape(self) -> Shape:
        """What TensorRT is to tune for: each axis's `opt`, the typical sample's size, or else the
        middle of its range.
        """
        middle = {name: (low + high) // 2 for name, (low, high) in self.space.ranges.items()}
        written = {name: axis.opt for name, axis in self.space.axes.items() if axis.opt}
        return self.space.nearest((self._sets.typical or middle | {"batch": 1}) | written)

    @computed_once
    def _sets(self) -> SampleSets:
        return sample_sets(self.entry, self._files, self.model)


def _matching(names: list[str], patterns: Sequence[str]) -> list[str]:
    return [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)]
