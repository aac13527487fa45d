"""The replay: runs a bundle's saved test cases on the device, and writes the device's verdict.

The host can only run the ONNX file on a CPU. So it saves some cases, with PyTorch's outputs, in
the bundle reports/<model>. On a Jetson, `python3 replay.pyz` builds the TensorRT engine, judges it
on those cases, measures its latency and memory, and writes the result to the bundle's device/.

Start from main.py. The checks themselves are in checks.py.
"""
