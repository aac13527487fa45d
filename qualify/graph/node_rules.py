"""Holds each node to the parser's rules on attributes, types, ranks and constant inputs."""

from collections.abc import Iterator
from functools import cached_property

import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from qualify.config.parser_rules import ParserRule, parser_limits
from qualify.config.targets import Target
from qualify.graph import editing
from qualify.graph.model_file import ModelFile
from qualify.graph.outline import Finding


class NodeRules:
    def __init__(self, file: ModelFile, target: Target, runtime: str | None) -> None:
        self._graph = ShapeInferencePass(False, False, False)(file.model.clone()).model.graph
        self._types, self._target, self._runtime = file.types, target, runtime

    def findings(self) -> Iterator[Finding]:
        """One for each rule that is broken. A missing operator has its own."""
        target = self._target
        known = target.parser.operators
        nodes = [n for n in self._graph.all_nodes() if not n.domain and n.op_type in known]
        for rule in parser_limits().rules:
            if target.before(rule.since) or not target.before(rule.before):
                continue
            if broken := [node for node in nodes if self._breaks(node, rule)]:
                yield self._finding(rule, broken)

    def _finding(self, rule: ParserRule, nodes: list[ir.Node]) -> Finding:
        def is_folded(node: ir.Node) -> bool:
            taken = self._operands(node, rule)
            return rule.folded or (rule.needs == "stored" and not self._fed.intersection(taken))

        lasting = [node for node in nodes if self._runtime == "tensorrt" or not is_folded(node)]
        first = (lasting or nodes)[0]
        where = f"{first.op_type} node '{editing.place_of(first)}'"
        more = f" and {len(nodes) - 1} more" * (len(nodes) > 1)
        unless = "" if lasting else ", unless onnxruntime folds it first"
        text = f"{where}{more}: TensorRT {self._target.tensorrt} {rule.problem}{unless}. {rule.fix}"
        return Finding(text, bool(lasting) and not rule.caveat)

    def _breaks(self, node: ir.Node, rule: ParserRule) -> bool:
        if rule.operators and node.op_type not in rule.operators:
            return False
        outputs = sum(bool(value.name) for value in node.outputs)
        return (
            (rule.has is None or rule.has in node.attributes)
            and all(_setting(node, name) & set(some) for name, some in rule.equal.items())
            and all(_setting(node, name) - set(some) for name, some in rule.other_than.items())
            and (rule.most_outputs is None or outputs > rule.most_outputs)
            and any(self._offends(value, rule) for value in self._operands(node, rule))
        )

    def _operands(self, node: ir.Node, rule: ParserRule) -> list[ir.Value]:
        chosen = [value for at, value in enumerate(node.inputs) if at in rule.inputs]
        return list(filter(None, chosen if rule.inputs else [*node.inputs, *node.outputs]))

    def _offends(self, value: ir.Value, rule: ParserRule) -> bool:
        kind = self._types.get(value.name)
        if rule.types and (kind is None or kind.name not in rule.types):
            return False
        if rule.least_rank or rule.most_rank:
            rank = None if value.shape is None else len(value.shape)
            if rank is None or rule.least_rank <= rank <= (rule.most_rank or rank):
                return False
        if rule.needs == "stored":
            # The parser makes a layer even of an Identity, whose result is then no weight.
            maker = value.producer()
            return not (maker.op_type == "Constant" if maker else value.is_initializer())
        return rule.needs is None or value in self._fed

    @cached_property
    def _fed(self) -> set[ir.Value]:
        """What depends on the values of the graph's inputs."""
        fed = {value for value in self._graph.inputs if not value.is_initializer()}
        for node in self._graph.all_nodes():
            taken = node.inputs[:1] if node.op_type == "CastLike" else node.inputs
            if node.op_type not in ("Shape", "Size") and fed.intersection(taken):
                fed.update(node.outputs)
        return fed


def _setting(node: ir.Node, name: str) -> set[object]:
    """The attribute's values. There are none if it is not set."""
    if name not in node.attributes:
        return set()
    value = node.attributes[name].value
    return set(value) if isinstance(value, list | tuple) else {value}
