"""The pytest plugin. It is the only package that knows pytest's hooks and xdist.

`entry.py` loads `main.py`, which adds the options and registers three objects. `Collection` adds
the tests, `Running` words their failures, and `Controller` gathers the evidence and signs off.
The first two also live in each xdist worker, and reach the controller through `transport.py`.
"""
