"""Private. Runs and compares ONNX files, on the host and on the device.

This package is zipped into replay.pyz, so it keeps to Python 3.8, relative imports, numpy and
onnxruntime.
"""
