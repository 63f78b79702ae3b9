"""The table here finds an optimizer by the name that `optimizer.name` gives it."""

import torch

from ...model.base import LanguageModel
from .base import OptimizerKind, OptimizerSettings, adamw
from .muon import Muon

OPTIMIZERS = {
    "adamw": OptimizerKind(adamw, is_elementwise=True),
    "muon": OptimizerKind(Muon, is_elementwise=False),
}


def make_optimizer(
    model: LanguageModel, settings: OptimizerSettings, dtype: torch.dtype
) -> torch.optim.Optimizer:
    matrices = model.matrices()
    others = [each for each in model.parameters() if each not in set(matrices)]
    groups = [
        {"params": matrices, "weight_decay": settings.weight_decay},
        {"params": others, "weight_decay": 0.0},
    ]
    return OPTIMIZERS[settings.name].build(groups, settings, dtype)
