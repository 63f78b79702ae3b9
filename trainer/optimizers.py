"""Which parameters get which update."""

import torch

from ..model import LanguageModel
from .settings import OptimizerSettings

STATE_KEYS = ("step", "exp_avg", "exp_avg_sq")


def make_optimizer(model: LanguageModel, settings: OptimizerSettings) -> torch.optim.Optimizer:
    matrices: list[torch.Tensor] = []
    others: list[torch.Tensor] = []
    for name, parameter in model.named_parameters():
        (matrices if parameter.ndim == 2 and name != "embedding" else others).append(parameter)
    return torch.optim.AdamW(
        [
            {"params": matrices, "weight_decay": settings.weight_decay},
            {"params": others, "weight_decay": 0.0},
        ],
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
