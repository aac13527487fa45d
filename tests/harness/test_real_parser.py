"""The newest target's tables against TensorRT-RTX's parser, over ONNX's own node tests.

Each case is tried as it is, and again with all but its first input stored, as an export has them.
"""

import re
import warnings
from unittest.mock import Mock

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests
from test_targets import TARGETS

from qualify.graph.model_file import ModelFile
from qualify.graph.shape_inputs import shape_inputs
from qualify.graph.target_checks import TargetChecks
from qualify.portable.runners.build import release

NEWEST = max(TARGETS.values(), key=lambda target: release(target.tensorrt))
# The tables pass these, and the parser refuses them.
MISSED = {
    "nonzero|roialign|.*deform_conv": "JetPack has the layer or plugin, which this build lacks",
    "scatter_elements_with_(dup|red)": "JetPack has a plugin for the reduction",
    "attention.*(mask.*causal|causal.*(mask|padded)|window.*mask)": "a caveat: only RTX says so",
    "scatter_elements_mean|tensorscatter_circular": "a caveat: only RTX says so",
    r"(resize_.*_scales_\w+|upsample_nearest)$": "a caveat: only RTX says so",
    "attention.*(diff_heads|4d_padded_kv|3d_local_window)": "the rules do not compare sizes",
    "training_dropout.*stored": "the check for training mode rejects it on every target",
    "identity_(sequence|opt)": "no task has an input that is not a tensor",
    "cast_e8m0": "TensorRT has the type for scales, and the rules do not say where",
    "range_float_type": "shape_inputs finds the input, and the stored case has one too",
    "clip_default_int8_(max|inbounds)": "the parser takes INT8 with some constant bounds",
    "celu_b?float16|matmul_1d_3d|equal_uint8.stored|mod_mixed_sign_int8": "no source foretells it",
}
# The tables refuse these, and the parser takes them.
STRICTER = {
    r"quantizelinear\w*$": "the zero point is an input, which only the builder refuses",
    r"dequantizelinear_e4m3fn\w*$": "the scale is an input, which only RTX is known to build",
    "swish": "the operator table of 10.15 lacks it",
}


def variants():
    with warnings.catch_warnings(action="ignore"):
        cases = [case for case in load_model_tests(kind="node") if "expanded" not in case.name]
    for case in cases:
        name, model = case.name.removeprefix("test_"), onnx.ModelProto()
        model.CopyFrom(case.model)
        yield name, model
        later = list(zip(model.graph.input, case.data_sets[0][0]))[1:]
        if later and all(isinstance(data, np.ndarray | np.generic) for _, data in later):
            for value, data in later:
                stored = onnx.numpy_helper.from_array(np.asarray(data), value.name)
                model.graph.initializer.append(stored)
            del model.graph.input[1:]
            yield f"{name}+stored", model


def tables_refuse(file):
    checks = TargetChecks(file, NEWEST, lambda: Mock(top_k={}), "tensorrt")
    # Not data_dependent_shapes: it is about the profile and onnxruntime, and not the parser.
    kinds = ("ir_version", "opset", "operators", "dtypes", "quantisation", "top_k")
    return any(finding.fatal for kind in kinds for finding in getattr(checks, kind)())


@pytest.mark.slow
def test_the_tables_agree_with_the_parser(tmp_path):
    trt = pytest.importorskip("tensorrt_rtx")
    logger, path = trt.Logger(trt.Logger.INTERNAL_ERROR), tmp_path / "case.onnx"
    trt.init_libnvinfer_plugins(logger, "")
    builder, missed, stricter, agreed = trt.Builder(logger), [], [], 0
    for name, model in variants():
        onnx.save(model, path)
        file, network = ModelFile(path), builder.create_network(0)
        parser = trt.OnnxParser(network, logger)
        taken = parser.parse_from_file(str(path))
        if taken == tables_refuse(file):
            (stricter if taken else missed).append(name)
        elif taken:
            agreed += 1
            inputs = map(network.get_input, range(network.num_inputs))
            sizes = {tensor.name for tensor in inputs if tensor.is_shape_tensor}
            assert sizes >= set(shape_inputs(file.model.graph)), name
    assert agreed > 1000
    for names, listed in ((missed, MISSED), (stricter, STRICTER)):
        assert [name for name in names if not any(re.match(p, name) for p in listed)] == []
        assert [p for p in listed if not any(re.match(p, name) for name in names)] == []
