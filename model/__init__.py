"""The architectures, their loss, and the way to open an exported one."""

from .architectures.delta import DeltaConfig, DeltaLM
from .architectures.transformer import TransformerConfig, TransformerLM
from .architectures.zeropoint import ZeroPointConfig, ZeroPointLM
from .base import LanguageModel
from .catalog import ModelConfig, build
from .loading import load

__all__ = [
    "DeltaConfig",
    "DeltaLM",
    "LanguageModel",
    "ModelConfig",
    "TransformerConfig",
    "TransformerLM",
    "ZeroPointConfig",
    "ZeroPointLM",
    "build",
    "load",
]
