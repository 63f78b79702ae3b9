"""The architectures, by the name that `model.kind` gives them."""

import operator
import pkgutil
from collections.abc import Mapping
from functools import reduce
from typing import TYPE_CHECKING, Any, get_type_hints

import torch

from .base import LanguageModel
from .config import ModelConfig as BaseConfig

# A class declares its settings as `config`, and those name its kind.
_CLASSES = [
    "delta:DeltaLM",
    "transformer:TransformerLM",
    "zeropoint:ZeroPointLM",
]

_MODELS = {
    get_type_hints(model)["config"]: model
    for model in (pkgutil.resolve_name(f"{__package__}.architectures.{name}") for name in _CLASSES)
}
_CONFIGS = {config.kind: config for config in _MODELS}

if TYPE_CHECKING:
    ModelConfig = BaseConfig
else:
    ModelConfig = reduce(operator.or_, _MODELS)  # a union, from which a job's `kind` chooses


def config_from(settings: Mapping[str, Any]) -> ModelConfig:
    if settings["kind"] not in _CONFIGS:
        raise ValueError(f"this version of slotstack has no {settings['kind']!r} architecture")
    return _CONFIGS[settings["kind"]](**settings)


def build(config: ModelConfig, vocab_size: int) -> LanguageModel:
    """A new model, drawn from torch's global generator."""
    return _MODELS[type(config)](config, vocab_size)


def build_on_meta(config: ModelConfig, vocab_size: int) -> LanguageModel:
    """A model with shapes and no memory."""
    with torch.device("meta"):
        return build(config, vocab_size)
