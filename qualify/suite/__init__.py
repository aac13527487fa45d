"""The standard tests. Each one runs once for every selected model. Start from test_parity.py.

They use only public names, so any of them can be copied into a project. Their fixtures are:

- `export`, which runs a case through PyTorch and through the ONNX file;
- `qualify_plan`, which lists the cases to run, in named groups;
- `qualify_file`, the ONNX file and what is read from its graph;
- `qualify_reference`, the PyTorch model;
- `qualify_entry`, the model's keys in models.toml;
- `qualify_build`, TensorRT's build of the file on this machine.
"""
