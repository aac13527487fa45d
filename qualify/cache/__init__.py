"""Keeps results between runs, under names that are hashes of all that the results depend on.

Start from cache.py, which manages the folders. memo.py stores single results in one of them,
keys.py says what goes into a name, and usage.py notices when the user's own code has changed.
"""
