"""Turns a failed case into one screen that says where and why the file is wrong.

Start at `diagnosis.py`. It shrinks the case, finds the first PyTorch module that differs, and
runs small experiments that name a cause. Nothing here can change a verdict.
"""
