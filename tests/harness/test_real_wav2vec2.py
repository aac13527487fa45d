"""What only the real wav2vec2 shows: it amplifies rounding, and its scores overflow FP16."""

import shutil

import pytest
from project import REPOSITORY, full_size

pytestmark = [pytest.mark.slow, full_size]

CASES = """
    import numpy as np
    import pytest
    import torch
    from transformers import AutoModelForCTC

    from qualify import Case

    @pytest.mark.model("wav2vec2")
    def test_constant_signal_is_no_false_alarm(export):
        for time in (400, 7530, 15120):
            export.compare(Case({"batch": 1, "time": time}, content="constant")).assert_parity()

    @pytest.mark.model("half")
    def test_simulation_fails_where_half_precision_pytorch_does(export):
        model = AutoModelForCTC.from_pretrained(
            "facebook/wav2vec2-base-960h", attn_implementation="eager", dtype=torch.float16
        )
        for time, overflows in ((5833, False), (5834, True)):
            result = export.compare(Case({"batch": 1, "time": time}))
            real = model(torch.from_numpy(result.inputs["input_values"]).half()).logits.isnan()
            assert real.any() == overflows
            assert np.array_equal(real.numpy(), np.isnan(result.actual["logits"]))
        result.assert_parity()
"""


def test_rounding_and_overflow(project):
    shutil.copy(REPOSITORY / "models.toml", project.root)
    with open(project.root / "models.toml", "a") as file:
        print('[models.half]\ncheckpoint = "facebook/wav2vec2-base-960h"', file=file)
        print('task = "ctc"\nengine = "fp16"', file=file)
    cases = project.write("test_cases.py", CASES)
    result = project.pytest(cases, "--model=wav2vec2,half", env={"HF_HUB_OFFLINE": "0"})
    assert "1 failed, 1 passed" in result.stdout, result.stdout
    project.assert_rejected("half", "overflows first at", "layers.11/attention/MatMul")
