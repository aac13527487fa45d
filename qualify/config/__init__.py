"""Reads models.toml and the user's sample files into validated, frozen data.

For models.toml, start from models_file.py, which makes an `Entry` of the keys that keys.py
defines. For samples, start from samples.py, which hands each kind of file or folder to its reader.
"""
