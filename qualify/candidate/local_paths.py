"""Takes this machine's paths out of the files that ship."""

import json
import os
import re
from pathlib import Path
from typing import Any

from qualify.portable.logs import log_giving_up

_STACK_TRACE = "pkg.torch.onnx.stack_trace"
# Where transformers notes the place that a model or a tokenizer was loaded from.
_ORIGIN_KEY = re.compile(r".*(name_or_path|_file)|cache_dir")


def strip_paths(folder: Path) -> None:
    """Remove absolute paths from the ONNX files and the JSON configs in `folder`."""
    for path in folder.glob("*.onnx"):
        _strip_stack_traces(path)
    for path in folder.rglob("*config.json"):
        try:
            written = json.loads(path.read_bytes())
        except ValueError as error:  # A custom task's own format.
            log_giving_up(f"looking for paths in {path.name}", error)
            continue
        if (clean := _without_origins(written)) != written:
            path.write_text(json.dumps(clean, indent=2) + "\n")


def _strip_stack_traces(path: Path) -> None:
    """Remove the stack trace that the dynamo exporter gives each node. Weights are not touched."""
    import onnx_ir as ir  # It takes a second, and a warm run does not need it.

    from qualify.graph.editing import mentions

    if not mentions(path, _STACK_TRACE):
        return
    model = ir.load(path)
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        for node in graph.all_nodes():
            node.metadata_props.pop(_STACK_TRACE, None)
    path.write_bytes(ir.to_proto(model).SerializeToString())


def _without_origins(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {
        key: _without_origins(item)
        for key, item in value.items()
        if not (_ORIGIN_KEY.fullmatch(key) and isinstance(item, str) and os.path.isabs(item))
    }
