"""What the fork server of `forking` holds: the libraries, and nothing of qualify."""

import gc
import importlib
import os
import sys

os.environ |= {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
for name in (
    *("jinja2", "onnx", "onnx_ir", "onnxruntime", "onnxscript", "pydantic", "torch._dynamo"),
    *("torch.export._trace", "torch.onnx", "torch.onnx._internal.exporter._core"),
    "transformers.modeling_utils",
    *(f"transformers.models.auto.{kind}_auto" for kind in ("modeling", "tokenization")),
):
    importlib.import_module(name)
# These are pytest plugins too, and pytest would warn that they were imported before it.
for name in {"anyio", "huggingface_hub"} & sys.modules.keys():
    sys.modules[name].__doc__ = "PYTEST_DONT_REWRITE"
gc.freeze()
