"""The files in a form that is judged: as they are, or with their Q/DQ pairs taken out."""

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
    graphs: dict[str, Outline], script: Script | None, unrounded: bool
) -> dict[str, Arithmetic]:
    """On the way to each output that the task names. That of the state before it counts too."""
    own = {n: (unrounded and graph.unrounded) or graph.arithmetic for n, graph in graphs.items()}
    found: dict[str, Arithmetic] = {}
    carried: list[Arithmetic] = []
    for binding in script.bindings if script else ():
        carried += [own[binding.part][theirs] for theirs in binding.carried.values()]
        for ours, theirs in binding.outputs.items():
            ways = [own[binding.part][theirs], *filter(None, [found.get(ours)]), *carried]
            found[ours] = Arithmetic(
                max(way.roundings for way in ways),
                any(way.quantised for way in ways),
                max(way.floats for way in ways),
                ways[0].on_a_grid,
                narrowest(way.quantised_to for way in ways),
            )
    return found or {name: way for ways in own.values() for name, way in ways.items()}


class GraphVariant:
    def __init__(
        self,
        paths: dict[str, Path],
        arithmetic: dict[str, Arithmetic],
        engine: str,
        run: Run,
        hashes: dict[str, str],
        script: Script | None,
        unrounded: bool = False,
    ) -> None:
        self._paths, self._threads, self.unrounded = paths, run.threads, unrounded
        # A step of a loop has too large a state to keep, so only the whole loop's outputs are.
        self._looping = {step.part for step in script.steps} if script and script.loops else set()
        self.policy = policy_for(arithmetic.values(), engine)
        self.policies: dict[str, Policy] = {
            output: policy_for([own], engine) for output, own in arithmetic.items()
        }
        self.kept = KeptResults(hashes, run, unrounded, repr(self.policy))

    def graph(self, part: str, simulated: bool = True) -> tuple[ir.Model, list[Rounded]]:
        """A copy to change, and the tensors that are rounded to FP16 in it."""
        from qualify.graph import editing, simulation, unrounding, unsigned

        model, policy = editing.load(self._paths[part]), self.policy
        if self.unrounded:
            unrounding.remove_pairs(model)
        unrounding.round_weights(model)
        unsigned.make_weights_unsigned(model)
        half = policy.half and simulated
        return model, simulation.simulate_half(model, policy.any_layer_half) if half else []

    def open_copy(self, model: ir.Model) -> Runner:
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
        if self.unrounded or (self.policy.quantised and not optimise):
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
        """What is judged: for FP16, a simulation. Raises `Failure` if the files do not load."""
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
        for part in () if self.unrounded else self._paths:
            self._open(part, optimise=True)  # The saved bytes must load too.
        require_live_rounding()
        return {part: self.open_copy(self.graph(part)[0]) for part in self._paths}

    @property
    def description(self) -> str:
        which = "floating-point tensor and weight" if self.policy.any_layer_half else "FP16 tensor"
        simulated = f", with every {which} rounded to FP16" if self.policy.half else ""
        return LazyRunner.description + simulated


def require_live_rounding() -> None:
    import onnx_ir as ir

    from qualify.graph import simulation
    from qualify.graph.sessions import open_copy

    model = ir.from_onnx_text(simulation.CANARY)
    simulation.simulate_half(model)
    if np.isfinite(open_copy(model, threads=1).run({"x": np.array([300.0])})["y"]).all():
        facts = ["It removes the casts that simulate FP16. Upgrade onnxruntime."]
        raise Unjudged("This onnxruntime hides FP16 overflow", facts, blocking=True)
