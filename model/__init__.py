"""This package defines the architectures and opens exported models."""

from .architectures.delta import DeltaConfig, DeltaLM
from .architectures.transformer import TransformerConfig, TransformerLM
from .architectures.zeropoint import ZeroPointConfig, ZeroPointLM
from .base import LanguageModel
from .catalog import build
from .config import ModelConfig
from .hooks import HookPoint
from .layers.attention import AttentionLayer
from .layers.base import Layer
from .loading import load

__all__ = [
    "AttentionLayer",
    "DeltaConfig",
    "DeltaLM",
    "HookPoint",
    "LanguageModel",
    "Layer",
    "ModelConfig",
    "TransformerConfig",
    "TransformerLM",
    "ZeroPointConfig",
    "ZeroPointLM",
    "build",
    "load",
]
