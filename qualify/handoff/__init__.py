"""What the people who deploy a bundle need, in forms that take no Python to read.

`interface.py` writes interface.json, which says how to feed each engine. `recipe.py` gives its
preprocessing, `known_answer.py` an input with its right outputs, and `triton.py` a server's config.
"""
