"""Whether a graph fits a JetPack target, going by tables. Nothing here runs TensorRT."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import onnx_ir as ir

from qualify.config.parser_rules import parser_limits
from qualify.config.targets import Target
from qualify.graph import editing
from qualify.graph.model_file import ModelFile
from qualify.graph.node_rules import NodeRules
from qualify.graph.outline import Finding, Footprint
from qualify.graph.qdq import QDQ, refusals
from qualify.graph.shape_inputs import shape_inputs
from qualify.portable.arrays import describe_shape
from qualify.portable.modules import Module
from qualify.portable.runners.build import release
from qualify.portable.runners.shape_ranges import shape_input_refusal

MOST_TOP_K = 3840
MOST_ELEMENTS = 2**31 - 1
_DATA_DEPENDENT = ("NonZero", "NonMaxSuppression", "RoiAlign")
_NO_BYTES = {
    *("Add", "Sub", "Mul", "Div", "Mod", "Min", "Max", "MaxPool"),
    *("Less", "LessOrEqual", "Greater", "GreaterOrEqual"),
}
_DECOMPOSED_BY = {"LayerNormalization": 16, "GroupNormalization": 17, "Gelu": 19, "Mish": 17}


@dataclass
class TargetChecks:
    file: ModelFile
    target: Target
    footprint: Callable[[], Footprint]
    runtime: str | None = None
    fleet: Sequence[Module] = ()

    @cached_property
    def _nodes(self) -> dict[tuple[str, str], list[ir.Node]]:
        """The nodes that TensorRT would be given, by domain and operator."""
        found: dict[tuple[str, str], list[ir.Node]] = {}
        if self.target.provider == "tensorrt":
            for node in self.file.model.graph.all_nodes():
                found.setdefault((node.domain, node.op_type), []).append(node)
        return found

    @cached_property
    def _types(self) -> dict[str | None, ir.DataType]:
        return self.file.types if self._nodes else {}

    def _takes_integers(self, node: ir.Node) -> bool:
        source = node.inputs[0].name if node.inputs[0] else None
        return not self._types.get(source, editing.FULL).is_floating_point()

    @property
    def _tensorrt(self) -> str:
        return f"TensorRT {self.target.tensorrt}"

    @property
    def _runtime(self) -> str:
        return f"onnxruntime {self.target.onnxruntime}"

    @property
    def _is_dynamic(self) -> bool:
        declared = self.file.outline.inputs.values()
        return any(isinstance(dim, str) for value in declared for dim in value.dims or [""])

    @property
    def _largest(self) -> str:
        return describe_shape(self.footprint().shape)

    def ir_version(self) -> Iterator[Finding]:
        version = self.file.outline.ir_version
        if version > self.target.max_ir and self.target.needs_onnxruntime(self.runtime):
            yield Finding(
                f"the file has IR version {version}, and {self._runtime} loads up to "
                f"{self.target.max_ir}. Export with TorchScript (dynamo=False): restamping a file "
                'can abort the runtime. If you deploy without it, set runtime = "tensorrt".',
                True,
            )

    def opset(self) -> Iterator[Finding]:
        opset, parser = self.file.outline.opset, self.target.parser
        fix = f"Export at opset {self.target.default_opset}."
        if opset > self.target.max_opset and self.target.needs_onnxruntime(self.runtime):
            most = self.target.max_opset
            yield Finding(
                f"the file has opset {opset}; {self._runtime} loads up to {most}. {fix}", True
            )
        elif self._nodes and not parser.min_opset <= opset <= parser.max_opset:
            span = f"{parser.min_opset} to {parser.max_opset}"
            yield Finding(f"{self._tensorrt} promises opsets {span}, not {opset}. {fix}", False)

    def operators(self) -> Iterator[Finding]:
        supported = self.target.parser.operators
        if self.file.has_functions and self._nodes and self.target.before("10.0"):
            yield Finding(
                f"{self._tensorrt} takes no local functions. Inline them for trtexec.", False
            )
        for (domain, op), nodes in self._nodes.items():
            where = f"{len(nodes)} in the file, first '{editing.name_of(nodes[0])}'"
            if op in supported and (not domain or op in ("Gelu", *QDQ)):  # The parser goes by name.
                continue
            if op in self.target.plugins:
                yield Finding(f"{op} relies on your TensorRT plugin, which was not checked.", False)
            elif domain == "com.microsoft":
                # With ranges, onnxruntime refuses to split a graph; trtexec never does.
                fatal = self._is_dynamic or self.runtime == "tensorrt"
                effect = (
                    "" if fatal else " onnxruntime can run it apart, but no engine can be built."
                )
                yield Finding(
                    f"{op} is onnxruntime's own, and {self._tensorrt} lacks it ({where}).{effect} "
                    "Use the file from before onnxruntime's optimiser or quantiser.",
                    fatal,
                )
            else:
                fix = "Rewrite the model without it, or choose a newer target."
                if op in _DECOMPOSED_BY:
                    opset = min(_DECOMPOSED_BY[op], self.target.default_opset)
                    fix = f"Export at opset {opset}, which decomposes it."
                elif "Quantize" in op or "Integer" in op or op.startswith("QLinear"):
                    fix = 'Quantise statically, in QDQ format, as precision = "int8" does.'
                yield Finding(f"{self._tensorrt} has no {op} ({where}). {fix}", True)
        if self._nodes:
            yield from NodeRules(self.file, self.target, self.runtime).findings()

    def dtypes(self) -> Iterator[Finding]:
        examples = {kind.name: name for name, kind in self._types.items()}
        for kind, name in examples.items():
            since = parser_limits().types.get(kind)
            if since is None or self.target.before(since):
                fix = "Cast it to float32, float16 or int32 before exporting."
                yield Finding(f"{self._tensorrt} has no {kind} ('{name}'). {fix}", True)
            elif kind == "DOUBLE" or (kind == "INT64" and self.target.before("9.0")):
                yield Finding(f"{self._tensorrt} narrows {kind} to 32 bits.", False)
        yield from islice(self._unsigned_bytes(), 1)
        for node in (node for op in ("ArgMax", "ArgMin") for node in self._nodes.get(("", op), [])):
            if self.target.before("8.6") and self._takes_integers(node):
                name = editing.label(node)
                yield Finding(f"{name} needs a float input on {self._tensorrt}. Cast it.", True)

    def _unsigned_bytes(self) -> Iterator[Finding]:
        """UINT8 is for inputs and outputs. The parser widens a constant, and what follows it."""
        graph, old = self.file.model.graph, self.target.before("8.6")

        def is_byte(value: ir.Value | None) -> bool:
            return value is not None and self._types.get(value.name) == ir.DataType.UINT8

        held = {value for value in graph.inputs if is_byte(value) and not value.is_initializer()}
        for value in held if self.target.before("8.5") else ():
            yield Finding(
                f"{self._tensorrt} takes no UINT8 input ('{value.name}'). Use float32.", True
            )
        for node in graph.all_nodes() if self._nodes else ():
            makes = node.op_type in ("Cast", "QuantizeLinear", "DynamicQuantizeLinear")
            made = [
                v for v in node.outputs if is_byte(v) and (makes or held.intersection(node.inputs))
            ]
            ends = [
                self._types.get(v.name, editing.FULL) for v in (*node.inputs, *node.outputs) if v
            ]
            floats = any(kind.is_floating_point() for kind in ends)
            if old and node.op_type == "Cast" and (made or node.inputs[0] in held) and not floats:
                only = f"{self._tensorrt} casts UINT8 only to and from floats"
                yield Finding(f"{only}, unlike {editing.label(node)}. Cast to float32 first.", True)
            if node.op_type in _NO_BYTES and held.intersection(node.inputs):
                name = editing.label(node)
                yield Finding(f"{name} takes no UINT8 on {self._tensorrt}. Cast it first.", True)
            held.update(made)
            for value in made:
                if value not in graph.outputs or self.target.before("8.5"):
                    fix = "Use int32 or bool, or quantise to signed INT8."
                    yield Finding(
                        f"{self._tensorrt} cannot hold UINT8 in '{value.name}'. {fix}", True
                    )

    def _formats(self) -> Iterator[Finding]:
        ways = self.file.outline.arithmetic.values()
        used = {way.quantised_to for way in ways if way.quantised} if self._nodes else set()
        for name in sorted(used - {*self.target.formats}):
            runs = ", ".join(["FP16", *map(str.upper, self.target.formats)])
            yield Finding(
                f"the file is {name.upper()}, which {self.target.name} cannot run. It runs {runs}: "
                "convert to one of those, or choose a newer target.",
                True,
            )
        for name in sorted(used & {*self.target.formats}):
            lacking = [module.name for module in self.fleet if name not in module.chip.formats]
            if lacking:
                yield Finding(
                    f"the file is {name.upper()}, which the GPU of {' and '.join(lacking)} cannot "
                    "run. Use FP16 there.",
                    True,
                )
            elif name in ("fp8", "fp4") and not self.fleet:
                yield Finding(f"{name.upper()} runs on Thor, and not on Orin.", False)

    def quantisation(self) -> Iterator[Finding]:
        yield from self._formats()
        nodes = [node for (_, op), some in self._nodes.items() if op in QDQ for node in some]
        refused: dict[tuple[str, str], list[ir.Node]] = {}
        for node in nodes:
            narrow = node.outputs[0] if node.op_type == QDQ[0] else node.inputs[0]
            for refusal in refusals(
                node, self._types.get(narrow.name if narrow else ""), self.target
            ):
                refused.setdefault(refusal, []).append(node)
        for (what, fix), found in refused.items():
            where = f"{len(found)} in the file, first '{editing.name_of(found[0])}'"
            yield Finding(f"{self._tensorrt} refuses {what} ({where}). Quantise with {fix}.", True)
        stored = (editing.constant(node.inputs[0]) for node in nodes if node.op_type == QDQ[1])
        if self.target.before("8.6") and any(
            t is not None and t.dtype == ir.DataType.INT8 for t in stored
        ):
            fix = "AddQDQPairToWeight=True avoids them."
            yield Finding(
                f"early releases of TensorRT 8 refuse weights stored as INT8. {fix}", False
            )

    def data_dependent_shapes(self) -> Iterator[Finding]:
        # onnxruntime keeps these from TensorRT, except with 8.6's parser and from its own 1.21.
        apart = release(self.target.tensorrt) != (8, 6) and release(self.target.onnxruntime) < (
            1,
            21,
        )
        for op in _DATA_DEPENDENT:
            for node in self._nodes.get(("", op), [])[:1]:
                start = f"{editing.label(node)} has a data-dependent shape, so"
                if op not in self.target.parser.operators:
                    fix = "Return a dense tensor instead."
                    yield Finding(f"{start} {self._tensorrt} cannot build it. {fix}", True)
                elif apart and self.runtime != "tensorrt":
                    effect = ", and with ranged axes the file then fails to load" * self._is_dynamic
                    yield Finding(
                        f"{start} under {self._runtime} it falls back from TensorRT{effect}. "
                        'runtime = "tensorrt" builds it whole.',
                        self._is_dynamic and self.runtime == "onnxruntime",
                    )
        for name in shape_inputs(self.file.model.graph) if self._nodes else ():
            if self.runtime != "onnxruntime":  # It makes a range of the values that it meets.
                yield Finding(shape_input_refusal(name), self.runtime == "tensorrt")
        for node in self._nodes.get(("", "If"), [])[:1]:
            yield Finding(
                f"{editing.label(node)} builds only if its branches' shapes agree, which was not "
                "checked. A squeeze on a dynamic axis is the usual source.",
                False,
            )

    def top_k(self) -> Iterator[Finding]:
        old = self.target.before("8.6")
        for node in self._nodes.get(("", "TopK"), []):
            name = editing.label(node)
            given = editing.small_value(node.inputs[1]) if node.inputs[1:] else None
            k: int | None = (
                int(given.max()) if given is not None else node.attributes.get_int("k", 0)
            )
            if not k and old:
                yield Finding(
                    f"{name} computes K, and {self._tensorrt} needs a constant. Fix K.", True
                )
            k = k or self.footprint().top_k.get(name)
            if k is None:
                yield Finding(
                    f"{name} has a K that depends on the data; keep it within {MOST_TOP_K}.", False
                )
            elif k >= MOST_TOP_K:
                advice = f"TensorRT's limit is {MOST_TOP_K}. Take fewer, or sort outside the graph."
                yield Finding(f"{name} has K = {k}, and {advice}", k > MOST_TOP_K)
            if old and self._takes_integers(node):
                yield Finding(f"{name} needs a float input on {self._tensorrt}. Cast it.", True)
            if self.target.before("8.5") and not node.attributes.get_int("largest", 1):
                yield Finding(
                    f"{name} would return maxima on {self._tensorrt}. Negate its input.", True
                )

    def tensor_volume(self) -> Iterator[Finding]:
        if not self._nodes:
            return
        for group, tensor in self.footprint().largest.items():
            if tensor.elements > MOST_ELEMENTS:
                fatal = group == "convolution" or self.target.before("10.0")
                verb = "allows" if fatal else "is confirmed for"
                yield Finding(
                    f"{tensor.node} gives {tensor.dims} at {self._largest}: "
                    f"{tensor.elements:,} elements, where {self._tensorrt} {verb} "
                    f"{MOST_ELEMENTS:,}. Lower the maxima in `axes`.",
                    fatal,
                )
        if unknown := self.footprint().unknown_tensors:
            yield Finding(f"the sizes of {unknown} tensors could not be worked out.", False)
