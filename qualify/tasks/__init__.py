"""Private. One module per kind of model: how to load it, feed it and read its outputs."""
