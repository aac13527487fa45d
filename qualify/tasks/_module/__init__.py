"""The parts of the task `module`, which learns from example calls what a custom task would say.

`arguments.py` takes a call apart into named arrays. `learning.py` finds their axes, and describes
them as a `Layout`. `mixing.py` then makes new rows of the recorded ones.
"""
