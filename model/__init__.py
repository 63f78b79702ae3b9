"""The architectures, their loss, and the way to open an exported one."""

from .base import LanguageModel
from .catalog import ModelConfig, build
from .delta import DeltaConfig, DeltaLM
from .exported import load
from .transformer import TransformerConfig, TransformerLM
from .zeropoint import ZeroPointConfig, ZeroPointLM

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
