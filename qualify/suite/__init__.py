"""The standard tests. Each one runs once for every selected model."""
