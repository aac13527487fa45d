"""Runs cases through both PyTorch and the ONNX file, and records how the two compare.

`plan.py` lists the cases, `comparator.py` turns a case into a result, and `recorder.py` sends that
to the report. Start with `comparator.py`. `scoring.py` scores both sides against the labels.
"""
