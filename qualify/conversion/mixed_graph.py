"""A graph whose blocks of nodes can each be switched to low precision, all in one session.

Opening a session for every mixture that a search tries would be slow. So each block gets a boolean
input of the graph as its switch, and each tensor that the block would round becomes
`Where(switch, rounded, original)`. All arithmetic stays in FP32: only the rounding is simulated.
"""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from qualify.graph.editing import FLOAT32, derive

# Given a tensor and an unused name, it adds nodes that round the tensor, and returns their result.
AddRounding = Callable[[ir.Value, str], ir.Value]


class MixedGraph:
    """Adds switches to a model, in place. The blocks are numbered from 0."""

    def __init__(self, model: ir.Model, blocks: int) -> None:
        self.model = model
        self._names_made = 0
        self._switches = [
            ir.val(f"low/{block}", ir.DataType.BOOL, ir.Shape([])) for block in range(blocks)
        ]
        model.graph.inputs.extend(self._switches)

    def feed(self, converted: set[int]) -> dict[str, np.ndarray]:
        """Return the inputs that put these blocks, and no others, in low precision."""
        return {
            str(switch.name): np.array(block in converted)
            for block, switch in enumerate(self._switches)
        }

    def convert_input(
        self, block: int, node: ir.Node, index: int, add_rounding: AddRounding
    ) -> None:
        """Round one input of one node while the block's switch is on."""
        value = node.inputs[index]
        assert value is not None
        node.replace_input_with(index, self._switched(block, value, add_rounding))

    def convert_output(self, block: int, value: ir.Value, add_rounding: AddRounding) -> None:
        """Round a tensor, for all nodes that read it, while the block's switch is on."""
        readers = list(value.uses())
        switched = self._switched(block, value, add_rounding)
        for node, index in readers:
            node.replace_input_with(index, switched)

    def convert_weight(
        self,
        block: int,
        node: ir.Node,
        rounded_weight: Callable[[], np.ndarray],
        original: np.ndarray,
    ) -> None:
        """Make a layer use the rounded weight while the block's switch is on.

        The layer is replaced by an If, which reads only one of the two weights. `rounded_weight` is
        not called until the model is saved, and must return the shape of `original`.
        """
        name = self._unused_name()
        shape = ir.Shape(original.shape)
        lazy = ir.LazyTensor(lambda: ir.tensor(rounded_weight()), FLOAT32, shape, name=name)
        rounded = ir.val(name, const_value=lazy)
        self.model.graph.register_initializer(rounded)

        branches = {
            "then_branch": self._branch(node, rounded),
            "else_branch": self._branch(node, node.inputs[1]),
        }
        if_node = ir.node("If", [self._switches[block]], branches, name=self._unused_name())
        ir.convenience.replace_nodes_and_values(
            self.model.graph, node, [node], [if_node], node.outputs, if_node.outputs
        )

    def _branch(self, layer: ir.Node, weight: ir.Value | None) -> ir.Graph:
        """Return a subgraph that holds only a copy of the layer, with this weight."""
        inputs = [layer.inputs[0], weight, *layer.inputs[2:]]
        output = ir.val(self._unused_name(), FLOAT32)
        copy = ir.Node("", layer.op_type, inputs, layer.attributes.values(), outputs=[output])
        return ir.Graph([], [output], nodes=[copy], name=self._unused_name())

    def _switched(self, block: int, value: ir.Value, add_rounding: AddRounding) -> ir.Value:
        """Add `Where(switch, rounded, value)` to the graph, and return its output."""
        rounded = add_rounding(value, self._unused_name())
        # `derive` puts the node after its first input, so the switch takes that place only later.
        result = derive(rounded, self._unused_name(), "Where", rounded, value)
        result.producer().replace_input_with(0, self._switches[block])  # type: ignore[union-attr]
        return result

    def _unused_name(self) -> str:
        self._names_made += 1
        return f"switch/{self._names_made}"
