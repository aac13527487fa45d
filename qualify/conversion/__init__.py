"""Converts an FP32 export to FP16 or INT8, apart from the few layers that would spoil its outputs.

Start from `convert.py`, which runs the two stages in turn:

1. `fp16.py` finds the nodes that must stay in FP32, because they would overflow or lose too much.
2. For an INT8 file, `int8.py` then adds QuantizeLinear and DequantizeLinear pairs. It draws on
   `layer_groups.py` for where they go, `activations.py` and `scales.py` for their scales, and
   `smoothing.py` for SmoothQuant.

Both stages choose by measuring. `mixed_graph.py` gives each block of nodes a switch between high
and low precision, `search.py` tries settings of the switches on the inputs of `calibration.py`,
and `error_budget.py` says whether a setting is accurate enough. Last, `half_cache.py` lets a
decoder pass its cache from call to call in FP16.
"""
