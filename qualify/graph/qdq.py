"""What TensorRT demands of QuantizeLinear and DequantizeLinear, and what it fuses with them."""

from collections.abc import Iterator

import onnx_ir as ir

from qualify.config.targets import Target
from qualify.graph import editing

QDQ = ("QuantizeLinear", "DequantizeLinear")
_LAYERS = ("MatMul", "Gemm", "Conv", "ConvTranspose")
# What TensorRT can fuse onto the end of a layer's kernel.
_EPILOGUES = ("Add", "Relu", "Clip", "LeakyRelu", "Sigmoid", "Mul", "MaxPool", "AveragePool")


def int8_nodes(graph: ir.Graph) -> list[ir.Node]:
    """Return the nodes that TensorRT turns into INT8 kernels, in the graph's order.

    Those are the Q/DQ pairs, the layers that read them, and the nodes that only lead from such a
    layer to another pair. A cast between them, or a pin to FP32, would prevent the fusion.
    """
    fused = {node for node in graph if node.op_type in QDQ}
    for node in graph:
        computed = [value for value in node.inputs if value and editing.constant(value) is None]
        sources = [value.producer() for value in computed]
        if sources and fused.issuperset(sources) and node.op_type in (*_LAYERS, *_EPILOGUES):
            fused.add(node)
    # Going backwards, drop each epilogue whose result is needed as a float.
    for node in reversed(graph):
        if node.op_type in _EPILOGUES:
            readers = node.successors()
            if not readers or not fused.issuperset(readers):
                fused.discard(node)
    return [node for node in graph if node in fused]


def refusals(node: ir.Node, dtype: ir.DataType | None, target: Target) -> Iterator[tuple[str, str]]:
    """Yield each thing that TensorRT refuses in a Q or DQ node, with the option that avoids it.

    `dtype` is the type of the node's quantised side. The options are mostly those of onnxruntime's
    quantiser.
    """
    data, *other_inputs = node.inputs
    constants = [editing.constant(value) for value in other_inputs if value is not None]
    has_zero_point = len(constants) > 1
    if not has_zero_point:
        constants.append(None)
    scale, zero_point = constants[:2]  # Either is None where it is computed.
    has_blocks = bool(node.attributes.get_int("block_size", 0))

    if dtype == ir.DataType.INT32:
        yield "a bias quantised to INT32", "QuantizeBias=False"
    if dtype == ir.DataType.UINT8:
        yield "quantisation to UINT8", "activation_type and weight_type QInt8"
    if not has_zero_point and target.before("9.0"):
        yield "a missing zero point", "an explicit zero point"
    # The parser of 8.x takes any scale's bytes for FP32.
    if scale is not None and scale.dtype != editing.FLOAT32 and target.before("9.0"):
        yield "a scale that is not FP32", 'FP32 scales (ModelOpt: high_precision_dtype="fp32")'
    if scale is None or (has_zero_point and zero_point is None):
        # From 10.8 a block's scales may themselves be quantised, or worked out from the data.
        if not has_blocks or target.before("10.8"):
            yield "a scale or zero point that is not constant", "static quantisation"
        return
    if zero_point is not None and zero_point.numpy().any():
        yield "a zero point that is not 0", "ActivationSymmetric=True and WeightSymmetric=True"
    if not (scale.numpy() > 0).all():
        yield "a scale that is not positive", "calibration data that reaches every tensor"
    if scale.size > 1 and not has_blocks and _misses_its_axis(node, data, scale.size):
        yield "scales that do not match their axis", "one scale for each channel"


def _misses_its_axis(node: ir.Node, data: ir.Value | None, scale_count: int) -> bool:
    """Return whether the node quantises a weight whose axis has another size than `scale_count`."""
    producer = data.producer() if data else None
    source = producer.inputs[0] if producer and producer.op_type in QDQ else data
    weight = editing.constant(source)
    if weight is None:
        return False
    from_axis_on = list(weight.shape)[node.attributes.get_int("axis", 1) :]
    return not from_axis_on or from_axis_on[0] != scale_count
