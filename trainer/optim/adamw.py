"""AdamW, and the state that it keeps."""

import torch

from ...model import LanguageModel
from ..config.job import OptimizerSettings

STATE_KEYS = ("step", "exp_avg", "exp_avg_sq")


def make_adamw(model: LanguageModel, settings: OptimizerSettings) -> torch.optim.Optimizer:
    """For every parameter that Muon does not take."""
    matrices = model.matrices()
    others = [each for each in model.parameters() if each not in set(matrices)]
    groups = [
        {"params": matrices, "weight_decay": settings.weight_decay},
        {"params": others, "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(
        groups[1:] if settings.name == "muon" else groups,
        lr=settings.lr,
        betas=(settings.beta1, settings.beta2),
        fused=True,
    )


def fill_state(optimizer: torch.optim.Optimizer) -> None:
    """Make now what AdamW makes at its first step, so that it can always be saved and loaded."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            optimizer.state[parameter] = {
                key: parameter.new_zeros(() if key == "step" else parameter.shape)
                for key in STATE_KEYS
            }
