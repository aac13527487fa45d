"""What TensorRT demands of QuantizeLinear and DequantizeLinear, and what it fuses with them."""

from collections.abc import Iterator

import onnx_ir as ir

from qualify.config.targets import Target
from qualify.graph import editing

QDQ = ("QuantizeLinear", "DequantizeLinear")
_PRODUCTS = ("MatMul", "Gemm", "Conv", "ConvTranspose")
_EPILOGUES = ("Add", "Relu", "Clip", "LeakyRelu", "Sigmoid", "Mul", "MaxPool", "AveragePool")


def int8_nodes(graph: ir.Graph) -> list[ir.Node]:
    """The pairs, the layers that read them, and steps that only lead from those to another pair.

    They become INT8 kernels. A cast between them, or a pin to FP32, would prevent that.
    """
    found = {node for node in graph if node.op_type in QDQ}
    for node in graph:
        sources = [v.producer() for v in node.inputs if v and editing.constant(v) is None]
        if sources and found.issuperset(sources) and node.op_type in (*_PRODUCTS, *_EPILOGUES):
            found.add(node)
    for node in reversed(graph):
        if node.op_type in _EPILOGUES and not found.issuperset(node.successors() or [None]):
            found.discard(node)
    return [node for node in graph if node in found]


def refusals(node: ir.Node, kind: ir.DataType | None, target: Target) -> Iterator[tuple[str, str]]:
    """What is refused, and the option of the quantiser that avoids it.

    `kind` is the type of the node's quantised side.
    """
    data, *rest = node.inputs
    given = [value for value in rest if value is not None]
    scale, zero = (*map(editing.constant, given), None)[:2]
    if kind == ir.DataType.INT32:
        yield "a bias quantised to INT32", "QuantizeBias=False"
    if kind == ir.DataType.UINT8:
        yield "quantisation to UINT8", "activation_type and weight_type QInt8"
    if len(given) < 2 and target.before("9.0"):
        yield "a missing zero point", "an explicit zero point"
    # The parser of 8.x takes any scale's bytes for FP32.
    if scale is not None and scale.dtype != editing.FULL and target.before("9.0"):
        yield "a scale that is not FP32", 'FP32 scales (ModelOpt: high_precision_dtype="fp32")'
    if scale is None or (zero is None and len(given) > 1):
        # From 10.8 a block's scales may themselves be quantised, or worked out from the data.
        if not (node.attributes.get_int("block_size", 0) and not target.before("10.8")):
            yield "a scale or zero point that is not constant", "static quantisation"
        return
    if zero is not None and zero.numpy().any():
        yield "a zero point that is not 0", "ActivationSymmetric=True and WeightSymmetric=True"
    if not (scale.numpy() > 0).all():
        yield "a scale that is not positive", "calibration data that reaches every tensor"
    if scale.size > 1 and not node.attributes.get_int("block_size", 0):
        source = data.producer() if data else None
        weight = editing.constant(source.inputs[0] if source and source.op_type in QDQ else data)
        axis = node.attributes.get_int("axis", 1)
        if weight is not None and scale.size not in list(weight.shape)[axis:][:1]:
            yield "scales that do not match their axis", "one scale for each channel"
