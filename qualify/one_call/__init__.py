"""`qualify.record` and `qualify.check`: from a model in a running script to an entry's verdict.

Start at `check.py`. It saves the model and its inputs, writes an entry for the task `module`, and
runs pytest on that entry. It judges nothing itself.
"""
