"""Which of the model's weights the checkpoint does not supply."""

from fnmatch import fnmatchcase

from qualify.config.schema import TASKS
from qualify.tasks.loading import load
from qualify.trial.facts import probe_batch, same
from qualify.trial.reference import Reference

_MOST_PROOFS = 16


def missing_weights(reference: Reference) -> tuple[list[str], list[str]]:
    """Those that inference uses: the ones that `untrained` names, and the rest."""
    used = reference.memo.data("missing weights", lambda: _used(reference, _missing(reference)))
    patterns = reference.spec.untrained
    named = [name for name in used if any(fnmatchcase(name, pattern) for pattern in patterns)]
    return named, [name for name in used if name not in named]


def _missing(reference: Reference) -> list[str]:
    task, model = reference.loaded
    if reference.spec.task in TASKS:
        return task._missing_weights or []
    # A user's loader reports nothing, but a weight that it leaves out changes with the seed.
    other = load(reference.spec, reference.checkpoint.path, seed=1)[1].state_dict()
    return [name for name, tensor in model.state_dict().items() if not tensor.equal(other[name])]


def _used(reference: Reference, names: list[str]) -> list[str]:
    """A weight is unused if the outputs stay the same with NaN in its place."""
    task, model = reference.loaded
    state = model.state_dict()
    if not names or not all(name in state and state[name].is_floating_point() for name in names):
        return names
    inputs = probe_batch(task).inputs
    before = reference.forward(inputs)

    def matters(group: list[str]) -> bool:
        kept = {name: state[name].clone() for name in group}
        try:
            for name in group:
                state[name].fill_(float("nan"))
            return not same(before, reference.forward(inputs))
        finally:
            for name in group:
                state[name].copy_(kept[name])

    if not matters(names):
        return []
    return names if len(names) > _MOST_PROOFS else [name for name in names if matters([name])]
