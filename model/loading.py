"""Opening the folder that `slotstack export` writes."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from . import llama
from .architectures.transformer import TransformerLM
from .base import LanguageModel
from .catalog import build_on_meta, config_from

FORMAT = 1
CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"


def stored_names(model: LanguageModel) -> dict[str, str]:
    """Each parameter's name in an export. The baseline goes under Llama's."""
    is_llama = isinstance(model, TransformerLM)
    return {name: llama.tensor_name(name) if is_llama else name for name in model.state_dict()}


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
    """An exported model, in float32."""
    config = read_config(folder)
    model = build_on_meta(config_from(config["model"]), config["vocab_size"])
    ours = {stored: name for name, stored in stored_names(model).items()}
    tensors = load_file(Path(folder, WEIGHTS_FILE).expanduser())
    model.load_state_dict({ours.get(name, name): t for name, t in tensors.items()}, assign=True)
    return model.to(device).eval()
