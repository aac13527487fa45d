"""The PyTorch side of a comparison: the checkpoint, its model, and what is learnt from it.

The ONNX file is judged against the outputs that this package computes. They are cached, so a
healthy second run need not load the model. Start with `reference.py`.
"""
