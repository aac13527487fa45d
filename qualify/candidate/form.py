"""The file in a form that is judged: as it is, or with its Q/DQ pairs taken out."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from qualify.errors import Failure, Unjudged, raise_if_the_machines_fault
from qualify.portable.judge.policy import Arithmetic, Policy, policy_for
from qualify.portable.runners.onnxruntime import OnnxRuntimeRunner, session_options
from qualify.portable.runners.runner import Runner, RuntimeFault
from qualify.run import step

if TYPE_CHECKING:
    import onnx_ir as ir

    from qualify.graph.simulation import Rounded


class Form:
    def __init__(
        self,
        path: Path,
        arithmetic: dict[str, Arithmetic],
        engine: str,
        threads: int,
        unrounded: bool = False,
    ) -> None:
        self._path, self._threads, self.unrounded = path, threads, unrounded
        self.policy = policy_for(arithmetic.values(), engine)
        self.policies: dict[str, Policy] = {
            output: policy_for([own], engine) for output, own in arithmetic.items()
        }

    def graph(self, simulated: bool = True) -> tuple[ir.Model, list[Rounded]]:
        """A copy to change, and the tensors that are rounded to FP16 in it."""
        from qualify.graph import editing, simulation, unrounding, unsigned

        model, policy = editing.load(self._path), self.policy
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

    def open(self, optimise: bool = True) -> Runner:
        """A session in which FP16 is not simulated."""
        if self.unrounded or (self.policy.quantised and not optimise):
            return self.open_copy(self.graph(simulated=False)[0])
        try:
            return OnnxRuntimeRunner(self._path, session_options(self._threads, optimise))
        except RuntimeFault as fault:
            raise_if_the_machines_fault(str(fault))
            raise Failure("onnxruntime cannot load the file", [str(fault)], blocking=True) from None

    @step
    def runner(self) -> Runner:
        """What is judged: for FP16, a simulation."""
        if not self.policy.half:
            return self.open()
        if not self.unrounded:
            self.open()  # The saved bytes must load too.
        require_live_rounding()
        runner = self.open_copy(self.graph()[0])
        which = "floating-point tensor and weight" if self.policy.any_layer_half else "FP16 tensor"
        runner.description += f", with every {which} rounded to FP16"
        return runner


def require_live_rounding() -> None:
    import onnx_ir as ir

    from qualify.graph import simulation
    from qualify.graph.sessions import open_copy

    model = ir.from_onnx_text(simulation.CANARY)
    simulation.simulate_half(model)
    if np.isfinite(open_copy(model, threads=1).run({"x": np.array([300.0])})["y"]).all():
        facts = ["It removes the casts that simulate FP16. Upgrade onnxruntime."]
        raise Unjudged("This onnxruntime hides FP16 overflow", facts, blocking=True)
