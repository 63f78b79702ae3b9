"""Opening the folder that `slotstack export` writes."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file

from .base import LanguageModel
from .catalog import assemble, config_from

FORMAT = 1
CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"


def load(folder: str | Path, device: str | torch.device = "cpu") -> LanguageModel:
    """An exported model, in float32."""
    folder = Path(folder).expanduser()
    if not (folder / CONFIG_FILE).is_file():
        raise FileNotFoundError(
            f"{folder} has no {CONFIG_FILE}; `slotstack export RUN DIR` makes an export of a run"
        )
    config = json.loads((folder / CONFIG_FILE).read_bytes())
    if config.get("slotstack_format") != FORMAT:
        raise ValueError(
            f"{folder} has slotstack_format {config.get('slotstack_format')}, "
            f"and this version of slotstack reads {FORMAT}"
        )
    tensors = load_file(folder / WEIGHTS_FILE)
    return assemble(config_from(config["model"]), config["vocab_size"], tensors).to(device).eval()
