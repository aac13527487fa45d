"""Turns a model's evidence into a verdict and a bundle, and reads bundles back.

A `Ledger` gathers the evidence. `verdict.py` judges it, and `publishing.py` writes the sign-off,
JUnit and the page. `gate.py` holds a bundle to the results that came back from devices.
"""
