"""Decides whether an ONNX file's outputs agree closely enough with PyTorch's.

Start from compare.py, which compares one *case* (one batch of inputs) under a `Rule` for each
output. It checks each value against a limit (policy.py, limit.py, scale.py) and each decision,
such as the chosen class, against PyTorch's (decision.py). pooled.py then checks what only many
cases together can show, and verdict.py gives the verdict. Every tolerance is in constants.py.

Throughout this package, `wanted` and `expected` are PyTorch's, and `got` and `actual` the file's.
"""
