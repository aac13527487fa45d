"""`Reference`, through which the rest of qualify reaches the trained PyTorch model."""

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
from qualify.reference.refusals import explain_first_refusal
from qualify.reference.runs import Runs
from qualify.reference.samples import SampleSets, read_sample_files, sample_sets
from qualify.run import Run, computed_once


class Reference:
    """One entry's trained PyTorch model, and what is learnt from it.

    Tests get it from the fixture `qualify_reference`. Its public members are `missing_weights`,
    `unused_weights`, `repeat_error` and `assert_state_is_declared`. Results come from the cache
    where they can, so the model may never be loaded.

    Args:
        entry: The model's table in models.toml.
        run: The run's options, and the channel for its records.

    Raises:
        Unjudged: If the checkpoint or the samples cannot be used, or a gate cannot be judged.
    """

    def __init__(self, entry: Entry, run: Run) -> None:
        # A bad sample file is reported before any model loads.
        self._sample_files = read_sample_files(entry)
        for key, samples in self._sample_files.items():
            run.progress(f"{key}: {samples}")
        checkpoint = resolve(entry, run)
        check_gates(entry, checkpoint)
        self.entry = entry
        self.run = run
        self.model = Model(entry, checkpoint, run)
        self.memo = self.model.memo
        if checkpoint.caveat:
            run.caveat("checkpoint", checkpoint.caveat)
        version = checkpoint.commit or checkpoint.digest
        run.send(Source(entry.checkpoint, version, checkpoint.digest))

    @property
    def repeat_error(self) -> float:
        """The largest absolute difference between two runs of PyTorch on one batch.

        It is 0 for a deterministic model, and 1 if the two runs' outputs differ in shape.
        """
        return self.facts.repeat_error

    def assert_state_is_declared(self) -> None:
        """Check that the model remembers nothing between calls but what its task has in `carried`.

        Raises:
            Unjudged: If a second call on the same input gives other outputs.
        """
        if self.facts.state:
            text = self.facts.about_state
            raise Unjudged("Only a first call can be compared", [text[0].upper() + text[1:]])

    def missing_weights(self) -> list[str]:
        """Find the weights that inference uses and the checkpoint lacks.

        Those that the entry's `untrained` matches are allowed, and recorded as a caveat.

        Returns:
            The names of the others. The list is empty for a complete checkpoint.
        """
        seeded = self.seeded_weights
        self.run.send(Untrained(seeded))
        if seeded:
            text = (
                f"Untrained weights were seeded: {', '.join(seeded)}. This tests the export, but "
                "its predictions mean nothing; pass a trained model with --checkpoint."
            )
            self.run.send(Caveat("untrained", text, urgent=True))
        return [name for name in self._all_missing_weights if name not in seeded]

    def unused_weights(self) -> list[str]:
        """Find the checkpoint's weights that belong to the model's layers, but were not loaded.

        Returns:
            Their names, without those that the entry's `unused` matches.
        """

        def compute() -> list[str]:
            with quiet():
                return weights.unused_weights(self.model.task, self.model.module)

        unused = self.memo.value("unused weights", list[str], compute)
        allowed = _matching(unused, self.entry.unused)
        return [name for name in unused if name not in allowed]

    @property
    def seeded_weights(self) -> list[str]:
        """The missing weights that the entry's `untrained` allows. They hold random numbers."""
        return _matching(self._all_missing_weights, self.entry.untrained)

    @computed_once
    def _all_missing_weights(self) -> list[str]:
        def compute() -> list[str]:
            model = self.model
            _, reseeded = load(self.entry, model.checkpoint, seed=1)
            return weights.missing_weights(model.task, model.module, reseeded, model.forward)

        return self.memo.value("missing weights", list[str], compute)

    def save_processor(self, folder: Path) -> None:
        """Write the files of the task's tokenizer or processor into `folder`."""
        self.model.task.save_processor(folder)

    def text_of(self, rows: list[list[int]]) -> list[str]:
        """Return the text that each row of a decoder's tokens spells."""
        return self.memo.value(
            ["text", rows], list[str], lambda: list(map(self.model.task.text_of, rows))
        )

    @computed_once
    def facts(self) -> Facts:
        """What a few small passes show of the model, such as its tensors' shapes and sizes."""

        def compute() -> Facts:
            model = self.model
            try:
                with quiet():
                    return learn(model.task, model.module, model.forward)
            except Unjudged as refusal:
                if refusal.cause != "axes":
                    raise
                space = Space.of(model.task)
                raise explain_first_refusal(refusal, self.entry, space, model.runs) from None

        return self.memo.value("facts", Facts, compute)

    @property
    def space(self) -> Space:
        """The shapes that the entry's `axes` allow."""
        return self.facts.space

    @computed_once
    def placement(self) -> Placement:
        """Measures how the task resizes, crops and pads a picture."""
        return Placement(self.model)

    @computed_once
    def runs(self) -> Runs:
        """Gives each case's batch, and PyTorch's outputs for it."""
        return Runs(self.model, self.facts)

    @property
    def samples(self) -> Samples:
        """The real inputs that judge the file."""
        return self._sets.judging

    @property
    def calibration(self) -> Samples:
        """The real inputs from which a conversion to FP16 or INT8 learns."""
        return self._sets.calibrating

    @property
    def samples_in_a_batch(self) -> int:
        """How many samples are run together.

        Where padding changes a row, a labelled sample runs alone, as its users would run it.
        """
        facts = self.facts
        space = facts.space
        padding_may_matter = space.row_axes and not (facts.rows_independent or space.is_loop)
        is_ranking = next(iter(facts.outputs.values())).decision.name == "ranking"
        if self.samples.has_labels and padding_may_matter and not is_ranking:
            return 1
        if facts.runs_samples_alone:
            return 1
        if any(name in space.axes for name in self.entry.unpadded_axes):
            return 1
        return space.rows_of_samples(TOKEN_BUDGET)

    @property
    def typical_shape(self) -> Shape:
        """The shape for which TensorRT is to tune the engine.

        Each axis has its `opt`, or else the typical sample's size, or else the middle of its range.
        """
        middle = {name: (low + high) // 2 for name, (low, high) in self.space.ranges.items()}
        written = {name: axis.opt for name, axis in self.space.axes.items() if axis.opt}
        typical = self._sets.typical or (middle | {"batch": 1})
        return self.space.nearest(typical | written)

    @computed_once
    def _sets(self) -> SampleSets:
        return sample_sets(self.entry, self._sample_files, self.model)


def _matching(names: list[str], patterns: Sequence[str]) -> list[str]:
    """Return the names that match any of the glob patterns."""
    return [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)]
