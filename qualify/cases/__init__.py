"""Chooses the inputs on which a file is compared with its model, and makes their arrays.

Start from case.py: a `Case` describes one batch. space.py knows the shapes that an entry allows.
boundaries.py lists the cases that are always run, the two sweeps draw more at random, and
batches.py turns any case into padded arrays.
"""
