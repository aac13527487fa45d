"""The parts of the task `yolo`. Only `library.py` imports Ultralytics."""
