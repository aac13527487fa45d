"""Runs ONNX files, with onnxruntime or as TensorRT engines, on the host and on the device.

Start from runner.py, whose `Runner` takes named arrays and gives named arrays. onnxruntime.py and
tensorrt.py implement it, and build.py says how an engine is built. script.py makes the calls that
one test case needs: a single call for most models, and a loop for a decoder or a streaming model.
"""
