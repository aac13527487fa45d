"""Private. Reads and rewrites ONNX graphs, and checks them without running them."""
