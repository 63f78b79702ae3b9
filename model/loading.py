"""`load` opens the folder that `slotstack export` writes."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from .base import LanguageModel
from .catalog import build_on_meta, config_from, fill

FORMAT = 1
CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"


def read_config(folder: str | Path) -> dict[str, Any]:
    path = Path(folder, CONFIG_FILE).expanduser()
    if not path.is_file():
        raise FileNotFoundError(
            f"{folder} has no {CONFIG_FILE}; `slotstack export RUN DIR` makes an export of a run"
        )
    config = json.loads(path.read_bytes())
    if config.get("slotstack_format") != FORMAT:
        raise ValueError(
            f"{folder} has slotstack_format {config.get('slotstack_format')}, "
            f"and this version of slotstack reads {FORMAT}"
        )
    return config


def load(folder: str | Path, device: str | torch.device = "cpu") -> LanguageModel:
    """Open an exported model, in float32 and in evaluation mode."""
    config = read_config(folder)
    model = build_on_meta(config_from(config["model"]), config["vocab_size"])
    ours = {model.export_name(name): name for name in model.state_dict()}
    tensors = load_file(Path(folder, WEIGHTS_FILE).expanduser())
    return fill(model, {ours.get(name, name): each for name, each in tensors.items()}).to(device)
