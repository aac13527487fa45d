"""Opens a model's ONNX files in onnxruntime, in the variant that is to be judged.

Every file is judged as it is, with FP16's rounding simulated, since a CPU would hide it. A
quantised file is also judged with its Q/DQ pairs taken out. That variant must match
PyTorch closely, which shows whether the graph is right apart from its rounding.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from qualify.candidate.kept_results import KeptResults, LazyRunner, Sessions
from qualify.errors import Failure, Unjudged, raise_if_the_machines_fault
from qualify.graph.outline import Outline
from qualify.portable.judge.policy import Arithmetic, Policy, narrowest, policy_for
from qualify.portable.runners.onnxruntime import OnnxRuntimeRunner, session_options
from qualify.portable.runners.runner import Runner, RuntimeFault
from qualify.portable.runners.script import Script
from qualify.run import Run, computed_once

if TYPE_CHECKING:
    import onnx_ir as ir

    from qualify.graph.simulation import Rounded


def arithmetic_of(
    graphs: dict[str, Outline], script: Script | None, without_qdq: bool
) -> dict[str, Arithmetic]:
    """The reduced precision on the way to each output, by the task's name for that output.

    `graphs` go by part. In a loop, an output also inherits the precision of the carried state.
    Without a `script`, the files' own names are used.
    """
    by_part = {
        part: graph.without_qdq if without_qdq and graph.without_qdq else graph.arithmetic
        for part, graph in graphs.items()
    }
    by_output: dict[str, Arithmetic] = {}
    of_state: list[Arithmetic] = []
    for binding in script.bindings if script else ():
        of_part = by_part[binding.part]
        of_state += [of_part[file_name] for file_name in binding.carried.values()]
        for name, file_name in binding.outputs.items():
            earlier_call = [by_output[name]] if name in by_output else []
            by_output[name] = _coarsest(of_part[file_name], [*earlier_call, *of_state])
    if by_output:
        return by_output
    return {name: item for of_part in by_part.values() for name, item in of_part.items()}


def _coarsest(of_output: Arithmetic, others: list[Arithmetic]) -> Arithmetic:
    """The arithmetic of an output that also depends on tensors with the `others`."""
    every = [of_output, *others]
    return Arithmetic(
        roundings=max(item.roundings for item in every),
        quantised=any(item.quantised for item in every),
        floats=max(item.floats for item in every),
        on_a_grid=of_output.on_a_grid,
        quantised_to=narrowest(item.quantised_to for item in every),
    )


class GraphVariant:
    """A model's files as they are or, if `without_qdq`, without their Q/DQ pairs.

    Attributes:
        policy: What the precision of the variant as a whole is allowed.
        policies: The same for each output.
        kept: The cache of onnxruntime's results for this variant.
    """

    def __init__(
        self,
        paths: dict[str, Path],
        arithmetic: dict[str, Arithmetic],
        engine: str,
        run: Run,
        hashes: dict[str, str],
        script: Script | None,
        without_qdq: bool = False,
    ) -> None:
        self._paths = paths
        self._threads = run.threads
        self.without_qdq = without_qdq
        # A step of a loop has too large a state to keep, so only the whole loop's outputs are.
        self._looping = {step.part for step in script.steps} if script and script.loops else set()
        self.policy = policy_for(arithmetic.values(), engine)
        self.policies: dict[str, Policy] = {
            output: policy_for([of_output], engine) for output, of_output in arithmetic.items()
        }
        self.kept = KeptResults(hashes, run, without_qdq, repr(self.policy))

    def graph(self, part: str, simulated: bool = True) -> tuple[ir.Model, list[Rounded]]:
        """A copy of one part's graph, and the tensors that the simulation rounds to FP16 in it."""
        from qualify.graph import editing, simulation, unrounding, unsigned

        model = editing.load(self._paths[part])
        if self.without_qdq:
            unrounding.remove_pairs(model)
        unrounding.round_weights(model)
        unsigned.make_weights_unsigned(model)
        if not (self.policy.half and simulated):
            return model, []
        return model, simulation.simulate_half(model, self.policy.any_layer_half)

    def open_copy(self, model: ir.Model) -> Runner:
        """A session for a changed copy of the graph. If it fails, the file is not to blame."""
        from qualify.graph.sessions import open_copy

        try:
            return open_copy(model, self._threads)
        except RuntimeFault as fault:
            raise_if_the_machines_fault(str(fault))
            what = "FP16 cannot be simulated" if self.policy.half else "A changed copy cannot run"
            raise Unjudged(f"{what} for this graph", [str(fault)], blocking=True) from None

    def _lazily(self, purpose: str, session: Callable[[str], Runner]) -> Sessions:
        """Runners that ask `session` for their part's only when the cache cannot answer."""

        def runner(part: str) -> Runner:
            results = None if part in self._looping else self.kept
            return LazyRunner(partial(session, part), results, f"{purpose}: {part}")

        return Sessions(purpose, {part: runner(part) for part in self._paths})

    def open(self, optimise: bool = True) -> Sessions:
        """Sessions in which FP16 is not simulated."""
        session = cache(partial(self._open, optimise=optimise))
        return self._lazily("plain" if optimise else "unoptimised", session)

    def _open(self, part: str, optimise: bool) -> Runner:
        if self.without_qdq or (self.policy.quantised and not optimise):
            return self.open_copy(self.graph(part, simulated=False)[0])
        options = session_options(self._threads, optimise)
        if not optimise:  # It serves two small cases, so arranging its weights would not pay.
            options.add_session_config_entry("session.disable_prepacking", "1")
        try:
            return OnnxRuntimeRunner(self._paths[part], options)
        except RuntimeFault as fault:
            raise_if_the_machines_fault(str(fault))
            which = self._paths[part].name if len(self._paths) > 1 else "the file"
            raise Failure(f"onnxruntime cannot load {which}", [str(fault)], blocking=True) from None

    @computed_once
    def runners(self) -> Sessions:
        """The sessions whose outputs are judged. Raises `Failure` if the files do not load."""
        self.kept.value("loads", bool, lambda: bool(self._sessions))
        return self._lazily("judged", lambda part: self._sessions[part])

    @property
    def runners_again(self) -> Sessions:
        """The sessions of `runners`, for a second run that the first one's result cannot answer."""
        return self._lazily("again", lambda part: self._sessions[part])

    @computed_once
    def _sessions(self) -> dict[str, Runner]:
        if not self.policy.half:
            return {part: self._open(part, optimise=True) for part in self._paths}
        if not self.without_qdq:
            for part in self._paths:
                self._open(part, optimise=True)  # The saved bytes must load too.
        require_live_rounding()
        return {part: self.open_copy(self.graph(part)[0]) for part in self._paths}

    @property
    def description(self) -> str:
        """How the variant is run, for the sign-off."""
        which = "floating-point tensor and weight" if self.policy.any_layer_half else "FP16 tensor"
        simulated = f", with every {which} rounded to FP16" if self.policy.half else ""
        return LazyRunner.description + simulated


def require_live_rounding() -> None:
    """Raise unless this onnxruntime keeps the casts with which FP16 is simulated.

    It runs a tiny graph that must overflow in FP16.
    """
    import onnx_ir as ir

    from qualify.graph import simulation
    from qualify.graph.sessions import open_copy

    model = ir.from_onnx_text(simulation.CANARY)
    simulation.simulate_half(model)
    if np.isfinite(open_copy(model, threads=1).run({"x": np.array([300.0])})["y"]).all():
        facts = ["It removes the casts that simulate FP16. Upgrade onnxruntime."]
        raise Unjudged("This onnxruntime hides FP16 overflow", facts, blocking=True)
