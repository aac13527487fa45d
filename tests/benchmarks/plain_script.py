"""The yardsticks: one process on all cores that loads, exports and compares, without qualify.

With a folder of cases it is the baseline. Without one it checks a single sentence.
"""

import json
import sys
import time
import warnings
from pathlib import Path

phases, _last = {}, time.perf_counter()


def lap(phase):
    global _last
    now = time.perf_counter()
    phases[phase] = phases.get(phase, 0) + now - _last
    _last = now


def main(checkpoint, path, cases=None):
    import numpy as np
    import onnx
    import onnxruntime
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    class Classifier(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = AutoModelForSequenceClassification.from_pretrained(
                checkpoint, attn_implementation="eager"
            )

        def forward(self, input_ids, attention_mask):
            return self.inner(input_ids, attention_mask).logits

    model = Classifier().eval()
    sentence = AutoTokenizer.from_pretrained(checkpoint)("The kettle is on.", return_tensors="np")
    names = ["input_ids", "attention_mask"]
    lap("import and load")
    torch.onnx.export(
        model,
        tuple(torch.from_numpy(sentence[name]) for name in names),
        path,
        input_names=names,
        output_names=["logits"],
        dynamic_axes={name: {0: "batch", 1: "sequence"} for name in names},
        opset_version=18,
        dynamo=False,
    )
    lap("export")
    onnx.checker.check_model(path)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    lap("check and session")
    for batch in map(np.load, sorted(Path(cases).glob("*.npz"))) if cases else [sentence]:
        feed = {name: batch[name] for name in names}
        with torch.no_grad():
            wanted = model(*map(torch.from_numpy, feed.values())).numpy()
        lap("PyTorch")
        assert np.abs(session.run(None, feed)[0] - wanted).max() < 1e-2
        lap("onnxruntime")
    print(json.dumps(phases))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(*sys.argv[1:])
