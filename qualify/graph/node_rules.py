"""Checks each node against the limits of TensorRT's ONNX parser, for the target's release.

The limits are rules on attributes, types, ranks and constant inputs, which are listed in
`config/data/parser_rules.toml`. A rule describes what is refused, so a node breaks it when it meets
every condition that the rule sets.
"""

from collections.abc import Iterator
from functools import cached_property

import onnx_ir as ir

from qualify.config.parser_rules import ParserRule, parser_limits
from qualify.config.targets import Target
from qualify.graph import editing
from qualify.graph.model_file import ModelFile
from qualify.graph.outline import Finding


class NodeRules:
    """Applies the parser's rules to one file."""

    def __init__(self, file: ModelFile, target: Target, runtime: str | None) -> None:
        """`runtime` is "tensorrt" or "onnxruntime" if the entry says which one loads the file."""
        self._graph = editing.with_inferred_shapes(file.model).graph
        self._types = file.types
        self._target = target
        self._runtime = runtime

    def findings(self) -> Iterator[Finding]:
        """Yield a finding for each rule that is broken.

        Operators that the parser lacks altogether are skipped, since another check reports them.
        """
        target = self._target
        supported = target.parser.operators
        nodes = [
            node
            for node in self._graph.all_nodes()
            if not node.domain and node.op_type in supported
        ]
        for rule in parser_limits().rules:
            applies_to_release = not target.before(rule.since) and target.before(rule.before)
            if not applies_to_release:
                continue
            offenders = [node for node in nodes if self._breaks(node, rule)]
            if offenders:
                yield self._finding(rule, offenders)

    def _finding(self, rule: ParserRule, offenders: list[ir.Node]) -> Finding:
        """Describe a broken rule. It is fatal only if some offender is sure to reach TensorRT."""
        reaching = [node for node in offenders if not self._may_be_folded(node, rule)]
        first = reaching[0] if reaching else offenders[0]
        where = f"{first.op_type} node '{editing.place_of(first)}'"
        more = f" and {len(offenders) - 1} more" if len(offenders) > 1 else ""
        unless = "" if reaching else ", unless onnxruntime folds it first"
        text = f"{where}{more}: TensorRT {self._target.tensorrt} {rule.problem}{unless}. {rule.fix}"
        return Finding(text, fatal=bool(reaching) and not rule.caveat)

    def _may_be_folded(self, node: ir.Node, rule: ParserRule) -> bool:
        """Return whether onnxruntime's constant folding may mend the node for TensorRT."""
        if self._runtime == "tensorrt":
            return False
        if rule.folded:
            return True
        return rule.needs == "stored" and self._from_inputs.isdisjoint(_operands(node, rule))

    def _breaks(self, node: ir.Node, rule: ParserRule) -> bool:
        """Return whether the node meets every condition of the rule."""
        if rule.operators and node.op_type not in rule.operators:
            return False
        if rule.has is not None and rule.has not in node.attributes:
            return False
        for name, refused in rule.equal.items():
            if _attribute_values(node, name).isdisjoint(refused):
                return False
        for name, accepted in rule.other_than.items():
            if _attribute_values(node, name).issubset(accepted):
                return False
        used_outputs = [value for value in node.outputs if value.name]
        if rule.most_outputs is not None and len(used_outputs) <= rule.most_outputs:
            return False
        return any(self._offends(value, rule) for value in _operands(node, rule))

    def _offends(self, value: ir.Value, rule: ParserRule) -> bool:
        """Return whether one tensor meets the rule's conditions on type, rank and origin."""
        dtype = self._types.get(value.name)
        if rule.types and (dtype is None or dtype.name not in rule.types):
            return False
        if rule.least_rank or rule.most_rank:
            if value.shape is None:
                return False
            rank = len(value.shape)
            too_high = rule.most_rank and rank > rule.most_rank
            if rank >= rule.least_rank and not too_high:
                return False
        if rule.needs == "stored":
            return not _is_stored(value)
        if rule.needs == "unfed":
            return value in self._from_inputs
        return True

    @cached_property
    def _from_inputs(self) -> set[ir.Value]:
        """The tensors that depend on the values of the graph's inputs, not only on their shapes."""
        dependent = {value for value in self._graph.inputs if not value.is_initializer()}
        for node in self._graph.all_nodes():
            # CastLike takes only the type of its second input.
            read = node.inputs[:1] if node.op_type == "CastLike" else node.inputs
            if node.op_type not in ("Shape", "Size") and dependent.intersection(read):
                dependent.update(node.outputs)
        return dependent


def _operands(node: ir.Node, rule: ParserRule) -> list[ir.Value]:
    """Return the inputs that the rule names, or all inputs and outputs if it names none."""
    if rule.inputs:
        values = [value for index, value in enumerate(node.inputs) if index in rule.inputs]
    else:
        values = [*node.inputs, *node.outputs]
    return [value for value in values if value is not None]


def _is_stored(value: ir.Value) -> bool:
    """Return whether the parser sees a weight. It makes a layer even of an Identity of one."""
    producer = value.producer()
    if producer:
        return producer.op_type == "Constant"
    return value.is_initializer()


def _attribute_values(node: ir.Node, name: str) -> set[object]:
    """Return an attribute's value or values as a set, which is empty if it is not set."""
    if name not in node.attributes:
        return set()
    value = node.attributes[name].value
    return set(value) if isinstance(value, list | tuple) else {value}
