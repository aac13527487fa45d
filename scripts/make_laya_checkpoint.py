"""Build a Laya checkpoint on a real encoder, with a seeded and untrained head.

It stands in for convaiinnovations/laya where that cannot be downloaded:

    python scripts/make_laya_checkpoint.py build/laya
    pytest -n auto --model laya --checkpoint build/laya
"""

import argparse
import json
from pathlib import Path

import torch
from laya.common import build_model
from safetensors.torch import save_file
from transformers import AutoTokenizer


def make_checkpoint(folder: Path, encoder: str) -> None:
    settings = {
        "encoder": encoder,
        "head_layers": 2,
        "max_len": 512,
        "head_max_len": 192,
        "act_costs": {"escalate": 0.5},
    }
    torch.manual_seed(0)
    model = build_model(settings)
    model.encoder.config.save_pretrained(folder / "encoder")
    AutoTokenizer.from_pretrained(encoder).save_pretrained(folder / "tokenizer")
    save_file(model.state_dict(), folder / "model.safetensors")
    (folder / "rl_agent_config.json").write_text(json.dumps(settings, indent=1))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--encoder", default="answerdotai/ModernBERT-base")
    arguments = parser.parse_args()
    make_checkpoint(arguments.folder, arguments.encoder)
