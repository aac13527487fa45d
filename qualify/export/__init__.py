"""Private. Turns a checkpoint into an ONNX file, once, in a content-addressed cache."""
