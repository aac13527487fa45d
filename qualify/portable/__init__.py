"""The code that runs both on the host, under pytest, and on the device, in the replay.

A *bundle* is the folder reports/<model> that a run on the host writes: the ONNX file, saved test
cases, and signoff.json, which holds the verdict and the hash of every other file. The *replay*
runs those cases again on a Jetson. This package is zipped into the bundle as replay.pyz, so it
keeps to Python 3.8, numpy and relative imports.

Start from judge/compare.py to see how outputs are judged, from runners/runner.py to see how a
file is run, and from replay/main.py to see what happens on the device.
"""
