"""What several built-in tasks have in common.

`pretrained.py` loads a transformers checkpoint. `text.py`, `pictures.py`, `scores.py` and
`generation.py` build on it, and the tasks subclass those.
"""
