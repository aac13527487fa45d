"""A graph whose blocks can each be switched to low precision, all in one session."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from qualify.graph.editing import FULL, derive

Convert = Callable[[ir.Value, str], ir.Value]  # A tensor and a fresh name -> it in low precision.


class MixedGraph:
    def __init__(self, model: ir.Model, blocks: int) -> None:
        self.model, self._made = model, 0
        self._flags = [ir.val(f"low/{at}", ir.DataType.BOOL, ir.Shape([])) for at in range(blocks)]
        model.graph.inputs.extend(self._flags)

    def feed(self, low: set[int]) -> dict[str, np.ndarray]:
        return {str(flag.name): np.array(at in low) for at, flag in enumerate(self._flags)}

    def _name(self) -> str:
        self._made += 1
        return f"switch/{self._made}"

    def _switched(self, block: int, value: ir.Value, lower: Convert) -> ir.Value:
        low, name = lower(value, self._name()), self._name()
        result = derive(low, name, "Where", low, value)
        result.producer().replace_input_with(0, self._flags[block])  # type: ignore[union-attr]
        return result

    def convert_input(self, block: int, node: ir.Node, at: int, lower: Convert) -> None:
        value = node.inputs[at]
        assert value is not None
        node.replace_input_with(at, self._switched(block, value, lower))

    def convert_output(self, block: int, value: ir.Value, lower: Convert) -> None:
        readers = list(value.uses())
        switched = self._switched(block, value, lower)
        for node, at in readers:
            node.replace_input_with(at, switched)

    def convert_weight(
        self, block: int, node: ir.Node, weight: Callable[[], np.ndarray], like: np.ndarray
    ) -> None:
        """The node becomes an If, which reads only one of the two weights."""
        name = self._name()
        lazy = ir.LazyTensor(lambda: ir.tensor(weight()), FULL, ir.Shape(like.shape), name=name)
        low = ir.val(name, const_value=lazy)
        self.model.graph.register_initializer(low)

        def branch(weights: ir.Value | None) -> ir.Graph:
            inputs, output = [node.inputs[0], weights, *node.inputs[2:]], ir.val(self._name(), FULL)
            step = ir.Node("", node.op_type, inputs, node.attributes.values(), outputs=[output])
            return ir.Graph([], [output], nodes=[step], name=self._name())

        branches = {"then_branch": branch(low), "else_branch": branch(node.inputs[1])}
        choice = ir.node("If", [self._flags[block]], branches, name=self._name())
        ir.convenience.replace_nodes_and_values(
            self.model.graph, node, [node], [choice], node.outputs, choice.outputs
        )
