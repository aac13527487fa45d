"""Reads and rewrites ONNX graphs with onnx-ir, and checks them without running them.

Start from `model_file.py`, which parses a file into the plain records of `outline.py`. The small
helpers in `editing.py` are used by nearly every other file here. The rest fall into three kinds:

- Reading: `arithmetic`, `footprint`, `embeddings`, `stored_weights`, `shape_inputs` and `layers`.
- Checking against a Jetson's TensorRT: `target_checks`, which calls on `node_rules` and `qdq`.
- Rewriting: `half` converts to FP16. `simulation`, `unrounding`, `bfloat16` and `unsigned` change
  how a CPU computes a graph. `taps` exposes inner tensors, and `sessions` runs a changed graph.
"""
