"""The architectures, by the name that `model.kind` gives them."""

from collections.abc import Mapping
from typing import Any

import torch

from .base import LanguageModel
from .delta import DeltaConfig, DeltaLM
from .transformer import TransformerConfig, TransformerLM

ModelConfig = DeltaConfig | TransformerConfig

_ARCHITECTURES: dict[str, tuple[Any, Any]] = {
    "slotstack": (DeltaConfig, DeltaLM),
    "transformer": (TransformerConfig, TransformerLM),
}


def config_from(settings: Mapping[str, Any]) -> ModelConfig:
    if settings["kind"] not in _ARCHITECTURES:
        raise ValueError(f"this version of slotstack has no {settings['kind']!r} architecture")
    config_type, _ = _ARCHITECTURES[settings["kind"]]
    return config_type(**settings)


def build(config: ModelConfig, vocab_size: int) -> LanguageModel:
    """A new model, drawn from torch's global generator."""
    _, model_type = _ARCHITECTURES[config.kind]
    return model_type(config, vocab_size)


def outline(config: ModelConfig, vocab_size: int) -> LanguageModel:
    """A model with shapes and no memory."""
    with torch.device("meta"):
        return build(config, vocab_size)
