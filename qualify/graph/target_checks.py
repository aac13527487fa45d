"""Checks whether a graph fits a JetPack target, going by tables. Nothing here runs TensorRT.

A target is a release of JetPack, with its versions of TensorRT and onnxruntime. A file is deployed
either with TensorRT alone, or with onnxruntime, which hands TensorRT the nodes that it can take and
runs the rest itself. So one fact may be fatal for the first and only a caveat for the second.
"""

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

MOST_TOP_K = 3840  # TensorRT's limit on the K of a TopK.
MOST_ELEMENTS = 2**31 - 1  # TensorRT's limit on the elements of one tensor.
_SIZED_BY_DATA = ("NonZero", "NonMaxSuppression", "RoiAlign")
_REFUSING_UINT8 = {
    *("Add", "Sub", "Mul", "Div", "Mod", "Min", "Max", "MaxPool"),
    *("Less", "LessOrEqual", "Greater", "GreaterOrEqual"),
}
# The last opset at which an exporter writes each of these as simpler operators.
_DECOMPOSED_BY = {"LayerNormalization": 16, "GroupNormalization": 17, "Gelu": 19, "Mish": 17}


@dataclass
class TargetChecks:
    """The checks of one file against one target. Each public method yields one check's findings."""

    file: ModelFile
    target: Target
    footprint: Callable[[], Footprint]  # The sizes at the largest shape, worked out on demand.
    runtime: str | None = None  # "tensorrt" or "onnxruntime", if the entry says which.
    fleet: Sequence[Module] = ()  # The Jetson modules that the file must run on, if any are named.

    def ir_version(self) -> Iterator[Finding]:
        """Check that the target's onnxruntime loads the file's IR version."""
        version = self.file.outline.ir_version
        if version > self.target.max_ir and self.target.needs_onnxruntime(self.runtime):
            yield Finding(
                f"the file has IR version {version}, and {self._onnxruntime} loads up to "
                f"{self.target.max_ir}. Export with TorchScript (dynamo=False): restamping a file "
                'can abort the runtime. If you deploy without it, set runtime = "tensorrt".',
                fatal=True,
            )

    def opset(self) -> Iterator[Finding]:
        """Check that onnxruntime loads the file's opset, and that TensorRT promises to."""
        opset = self.file.outline.opset
        parser = self.target.parser
        fix = f"Export at opset {self.target.default_opset}."
        if opset > self.target.max_opset and self.target.needs_onnxruntime(self.runtime):
            most = self.target.max_opset
            yield Finding(
                f"the file has opset {opset}; {self._onnxruntime} loads up to {most}. {fix}",
                fatal=True,
            )
        elif self._uses_tensorrt and not parser.min_opset <= opset <= parser.max_opset:
            span = f"{parser.min_opset} to {parser.max_opset}"
            yield Finding(
                f"{self._tensorrt} promises opsets {span}, not {opset}. {fix}", fatal=False
            )

    def operators(self) -> Iterator[Finding]:
        """Check that TensorRT has every operator, and takes each node as it is written."""
        supported = self.target.parser.operators
        if self.file.has_functions and self._uses_tensorrt and self.target.before("10.0"):
            yield Finding(
                f"{self._tensorrt} takes no local functions. Inline them for trtexec.", fatal=False
            )
        for (domain, op), nodes in self._nodes.items():
            # The parser goes by name, so it also takes onnxruntime's own Gelu, Q and DQ.
            is_standard = not domain or op in ("Gelu", *QDQ)
            if not (op in supported and is_standard):
                yield self._missing_operator(domain, op, nodes)
        if self._uses_tensorrt:
            yield from NodeRules(self.file, self.target, self.runtime).findings()

    def _missing_operator(self, domain: str, op: str, nodes: list[ir.Node]) -> Finding:
        """Describe an operator that TensorRT's parser lacks, and what to do about it."""
        where = _count_and_first(nodes)
        if op in self.target.plugins:
            return Finding(
                f"{op} relies on your TensorRT plugin, which was not checked.", fatal=False
            )
        if domain == "com.microsoft":
            # With ranges, onnxruntime refuses to split a graph; trtexec never does.
            fatal = self._is_dynamic or self.runtime == "tensorrt"
            effect = "" if fatal else " onnxruntime can run it apart, but no engine can be built."
            return Finding(
                f"{op} is onnxruntime's own, and {self._tensorrt} lacks it ({where}).{effect} "
                "Use the file from before onnxruntime's optimiser or quantiser.",
                fatal,
            )
        if op in _DECOMPOSED_BY:
            opset = min(_DECOMPOSED_BY[op], self.target.default_opset)
            fix = f"Export at opset {opset}, which decomposes it."
        elif "Quantize" in op or "Integer" in op or op.startswith("QLinear"):
            fix = 'Quantise statically, in QDQ format, as precision = "int8" does.'
        else:
            fix = "Rewrite the model without it, or choose a newer target."
        return Finding(f"{self._tensorrt} has no {op} ({where}). {fix}", fatal=True)

    def dtypes(self) -> Iterator[Finding]:
        """Check that TensorRT has every element type, and takes it where the graph uses it."""
        example_tensors = {dtype.name: name for name, dtype in self._types.items()}
        for dtype, name in example_tensors.items():
            since = parser_limits().types.get(dtype)
            if since is None or self.target.before(since):
                fix = "Cast it to float32, float16 or int32 before exporting."
                yield Finding(f"{self._tensorrt} has no {dtype} ('{name}'). {fix}", fatal=True)
            elif dtype == "DOUBLE" or (dtype == "INT64" and self.target.before("9.0")):
                yield Finding(f"{self._tensorrt} narrows {dtype} to 32 bits.", fatal=False)
        yield from islice(self._uint8_findings(), 1)  # The rest tend to follow from the first.
        for node in self._nodes_of("ArgMax") + self._nodes_of("ArgMin"):
            if self.target.before("8.6") and self._takes_integers(node):
                yield self._needs_floats(node)

    def _uint8_findings(self) -> Iterator[Finding]:
        """Yield each use of UINT8 that TensorRT refuses, since it is only for inputs and outputs.

        The parser widens a UINT8 constant, and what follows from it, so those do not count.
        """
        if not self._uses_tensorrt:
            return
        graph = self.file.model.graph
        # The tensors that TensorRT would really have to hold as UINT8.
        held = {
            value for value in graph.inputs if self._is_uint8(value) and not value.is_initializer()
        }
        if self.target.before("8.5"):
            for value in held:
                yield Finding(
                    f"{self._tensorrt} takes no UINT8 input ('{value.name}'). Use float32.",
                    fatal=True,
                )
        for node in graph.all_nodes():
            reads_uint8 = not held.isdisjoint(node.inputs)
            new_uint8 = []
            if reads_uint8 or node.op_type in ("Cast", "QuantizeLinear", "DynamicQuantizeLinear"):
                new_uint8 = [value for value in node.outputs if self._is_uint8(value)]

            casts_uint8 = node.op_type == "Cast" and (new_uint8 or reads_uint8)
            if casts_uint8 and self.target.before("8.6") and not self._touches_floats(node):
                only = f"{self._tensorrt} casts UINT8 only to and from floats"
                yield Finding(
                    f"{only}, unlike {editing.label(node)}. Cast to float32 first.", fatal=True
                )
            if reads_uint8 and node.op_type in _REFUSING_UINT8:
                label = editing.label(node)
                yield Finding(
                    f"{label} takes no UINT8 on {self._tensorrt}. Cast it first.", fatal=True
                )
            held.update(new_uint8)
            for value in new_uint8:
                if value not in graph.outputs or self.target.before("8.5"):
                    fix = "Use int32 or bool, or quantise to signed INT8."
                    yield Finding(
                        f"{self._tensorrt} cannot hold UINT8 in '{value.name}'. {fix}", fatal=True
                    )

    def quantisation(self) -> Iterator[Finding]:
        """Check that the target runs the file's quantised formats, and takes its Q and DQ nodes."""
        yield from self._format_findings()
        qdq_nodes = []
        for (_, op), nodes in self._nodes.items():
            if op in QDQ:
                qdq_nodes += nodes

        refused: dict[tuple[str, str], list[ir.Node]] = {}
        for node in qdq_nodes:
            quantised = node.outputs[0] if node.op_type == "QuantizeLinear" else node.inputs[0]
            dtype = self._types.get(quantised.name if quantised else "")
            for refusal in refusals(node, dtype, self.target):
                refused.setdefault(refusal, []).append(node)
        for (what, fix), nodes in refused.items():
            where = _count_and_first(nodes)
            yield Finding(
                f"{self._tensorrt} refuses {what} ({where}). Quantise with {fix}.", fatal=True
            )

        if self.target.before("8.6") and any(map(_dequantises_stored_int8, qdq_nodes)):
            fix = "AddQDQPairToWeight=True avoids them."
            yield Finding(
                f"early releases of TensorRT 8 refuse weights stored as INT8. {fix}", fatal=False
            )

    def _format_findings(self) -> Iterator[Finding]:
        """Yield a finding for each format, such as FP8, that the target or a module may lack."""
        if not self._uses_tensorrt:
            return
        by_output = self.file.outline.arithmetic.values()
        used = {arithmetic.quantised_to for arithmetic in by_output if arithmetic.quantised}
        supported = set(self.target.formats)
        for name in sorted(used - supported):
            runs = ", ".join(["FP16", *map(str.upper, self.target.formats)])
            yield Finding(
                f"the file is {name.upper()}, which {self.target.name} cannot run. It runs {runs}: "
                "convert to one of those, or choose a newer target.",
                fatal=True,
            )
        for name in sorted(used & supported):
            lacking = [module.name for module in self.fleet if name not in module.chip.formats]
            if lacking:
                yield Finding(
                    f"the file is {name.upper()}, which the GPU of {' and '.join(lacking)} cannot "
                    "run. Use FP16 there.",
                    fatal=True,
                )
            elif name in ("fp8", "fp4") and not self.fleet:
                yield Finding(f"{name.upper()} runs on Thor, and not on Orin.", fatal=False)

    def data_dependent_shapes(self) -> Iterator[Finding]:
        """Check the places where values, and not only the inputs' shapes, decide a shape."""
        yield from self._findings_on_nodes_sized_by_data()
        # onnxruntime makes a range of the values that it meets.
        if self._uses_tensorrt and self.runtime != "onnxruntime":
            for name in shape_inputs(self.file.model.graph):
                yield Finding(shape_input_refusal(name), fatal=self.runtime == "tensorrt")
        if_nodes = self._nodes_of("If")
        if if_nodes:
            yield Finding(
                f"{editing.label(if_nodes[0])} builds only if its branches' shapes agree, which "
                "was not checked. A squeeze on a dynamic axis is the usual source.",
                fatal=False,
            )

    def _findings_on_nodes_sized_by_data(self) -> Iterator[Finding]:
        """Yield a finding for each operator such as NonZero that will not run in TensorRT."""
        # onnxruntime keeps these from TensorRT, except with 8.6's parser and from its own 1.21.
        has_parser_8_6 = release(self.target.tensorrt) == (8, 6)
        falls_back = not has_parser_8_6 and release(self.target.onnxruntime) < (1, 21)
        for op in _SIZED_BY_DATA:
            nodes = self._nodes_of(op)
            if not nodes:
                continue
            start = f"{editing.label(nodes[0])} has a data-dependent shape, so"
            if op not in self.target.parser.operators:
                fix = "Return a dense tensor instead."
                yield Finding(f"{start} {self._tensorrt} cannot build it. {fix}", fatal=True)
            elif falls_back and self.runtime != "tensorrt":
                effect = ""
                if self._is_dynamic:
                    effect = ", and with ranged axes the file then fails to load"
                yield Finding(
                    f"{start} under {self._onnxruntime} it falls back from TensorRT{effect}. "
                    'runtime = "tensorrt" builds it whole.',
                    fatal=self._is_dynamic and self.runtime == "onnxruntime",
                )

    def top_k(self) -> Iterator[Finding]:
        """Check each TopK's K against TensorRT's limit, and what old releases cannot do."""
        before_8_6 = self.target.before("8.6")
        for node in self._nodes_of("TopK"):
            label = editing.label(node)
            k = _constant_k(node)
            if not k:
                if before_8_6:
                    yield Finding(
                        f"{label} computes K, and {self._tensorrt} needs a constant. Fix K.",
                        fatal=True,
                    )
                k = self.footprint().top_k.get(label)
            if k is None:
                yield Finding(
                    f"{label} has a K that depends on the data; keep it within {MOST_TOP_K}.",
                    fatal=False,
                )
            elif k >= MOST_TOP_K:
                advice = f"TensorRT's limit is {MOST_TOP_K}. Take fewer, or sort outside the graph."
                yield Finding(f"{label} has K = {k}, and {advice}", fatal=k > MOST_TOP_K)
            if before_8_6 and self._takes_integers(node):
                yield self._needs_floats(node)
            if self.target.before("8.5") and not node.attributes.get_int("largest", 1):
                yield Finding(
                    f"{label} would return maxima on {self._tensorrt}. Negate its input.",
                    fatal=True,
                )

    def tensor_volume(self) -> Iterator[Finding]:
        """Check that no tensor has more elements than TensorRT allows, at the largest shape."""
        if not self._uses_tensorrt:
            return
        for group, tensor in self.footprint().largest.items():
            if tensor.elements > MOST_ELEMENTS:
                fatal = group == "convolution" or self.target.before("10.0")
                verb = "allows" if fatal else "is confirmed for"
                largest_shape = describe_shape(self.footprint().shape)
                yield Finding(
                    f"{tensor.node} gives {tensor.dims} at {largest_shape}: "
                    f"{tensor.elements:,} elements, where {self._tensorrt} {verb} "
                    f"{MOST_ELEMENTS:,}. Lower the maxima in `axes`.",
                    fatal,
                )
        unknown = self.footprint().unknown_tensors
        if unknown:
            yield Finding(f"the sizes of {unknown} tensors could not be worked out.", fatal=False)

    @cached_property
    def _nodes(self) -> dict[tuple[str, str], list[ir.Node]]:
        """The nodes that TensorRT would be given, by domain and operator.

        There are none if the target runs files without TensorRT.
        """
        nodes: dict[tuple[str, str], list[ir.Node]] = {}
        if self.target.provider == "tensorrt":
            for node in self.file.model.graph.all_nodes():
                nodes.setdefault((node.domain, node.op_type), []).append(node)
        return nodes

    def _nodes_of(self, op: str) -> list[ir.Node]:
        """Return the nodes of one standard operator that TensorRT would be given."""
        return self._nodes.get(("", op), [])

    @property
    def _uses_tensorrt(self) -> bool:
        return bool(self._nodes)

    @cached_property
    def _types(self) -> dict[str | None, ir.DataType]:
        """The element type of each tensor that TensorRT would be given, by its name."""
        return self.file.types if self._uses_tensorrt else {}

    def _is_uint8(self, value: ir.Value) -> bool:
        return self._types.get(value.name) == ir.DataType.UINT8

    def _takes_integers(self, node: ir.Node) -> bool:
        """Return whether the node's first input is known to be of a type that is no float."""
        name = node.inputs[0].name if node.inputs[0] else None
        return not self._types.get(name, editing.FLOAT32).is_floating_point()

    def _touches_floats(self, node: ir.Node) -> bool:
        """Return whether any input or output of the node is a float, or of an unknown type."""
        names = [value.name for value in (*node.inputs, *node.outputs) if value]
        return any(self._types.get(name, editing.FLOAT32).is_floating_point() for name in names)

    def _needs_floats(self, node: ir.Node) -> Finding:
        label = editing.label(node)
        return Finding(f"{label} needs a float input on {self._tensorrt}. Cast it.", fatal=True)

    @property
    def _tensorrt(self) -> str:
        """The target's TensorRT, as a message names it."""
        return f"TensorRT {self.target.tensorrt}"

    @property
    def _onnxruntime(self) -> str:
        """The target's onnxruntime, as a message names it."""
        return f"onnxruntime {self.target.onnxruntime}"

    @property
    def _is_dynamic(self) -> bool:
        """Whether some input has a dynamic axis, or declares no shape."""
        return any(
            declared.dims is None or any(isinstance(dim, str) for dim in declared.dims)
            for declared in self.file.outline.inputs.values()
        )


def _count_and_first(nodes: list[ir.Node]) -> str:
    """Return the words that tell a user how many such nodes there are, and where to find one."""
    return f"{len(nodes)} in the file, first '{editing.name_of(nodes[0])}'"


def _dequantises_stored_int8(node: ir.Node) -> bool:
    stored = editing.constant(node.inputs[0]) if node.op_type == "DequantizeLinear" else None
    return stored is not None and stored.dtype == ir.DataType.INT8


def _constant_k(node: ir.Node) -> int | None:
    """Return a TopK's K, which old opsets give as an attribute, or 0 if the graph computes it."""
    stored = editing.small_value(node.inputs[1]) if len(node.inputs) > 1 else None
    if stored is not None:
        return int(stored.max())
    return node.attributes.get_int("k", 0)
