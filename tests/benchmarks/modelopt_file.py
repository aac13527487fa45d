"""ModelOpt's INT8 file of a bundle's model. Run it with the Python that has nvidia-modelopt.

python tests/benchmarks/modelopt_file.py BUNDLE TARGET.onnx max|entropy
"""

import sys
from pathlib import Path

import numpy as np
from modelopt.onnx.quantization import quantize
from onnxruntime.quantization import CalibrationDataReader


class Samples(CalibrationDataReader):
    """Those that the bundle saved. They also judge the file, which is in ModelOpt's favour."""

    def __init__(self, bundle):
        cases = map(np.load, sorted(bundle.glob("cases/samples-*")))
        self.feeds = [{k[6:]: case[k] for k in case if k.startswith("input/")} for case in cases]
        self.rewind()

    def get_next(self):
        return next(self.left, None)

    def get_first(self):
        return self.feeds[0]

    def rewind(self):
        self.left = iter(self.feeds)


if __name__ == "__main__":
    bundle, target, method = Path(sys.argv[1]), sys.argv[2], sys.argv[3]
    quantize(
        str(bundle / "model/model.onnx"),
        quantize_mode="int8",
        calibration_data_reader=Samples(bundle),
        calibration_method=method,
        calibration_eps=["cpu"],
        output_path=target,
    )
