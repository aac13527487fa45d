"""Private. Builds the file with TensorRT-RTX, which needs no GPU. It never runs the engine."""
