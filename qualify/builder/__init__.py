"""Builds the file with NVIDIA's TensorRT-RTX, which needs no GPU. It never runs the engine.

That shows on the host whether TensorRT's parser and builder take the graph. Start at
`host_build.py`, which has `child.py` do the work in another process.
"""
