"""The `ddp` engine: plain data parallelism, with the whole optimizer on every rank.

It does without torch's wrapper. A step has one short backward pass, so there is nothing to overlap
with, and the wrapper regroups gradients after a launch's first step, which on three or more ranks
would round that step differently in a resumed run.
"""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .engine import Engine
from .optimizers import fill_state
from .step import StepLoss


class DDPEngine(Engine):
    def __init__(self, step_loss: StepLoss, optimizer: torch.optim.Optimizer, clip: float) -> None:
        super().__init__(step_loss.model, optimizer)
        fill_state(optimizer)
        self._step_loss, self._clip = step_loss, clip
        parameters = list(self.model.parameters())
        self._flat = parameters[0].new_zeros(self.model.parameter_count())
        self._gradients = self._flat.split([parameter.numel() for parameter in parameters])
        for parameter, gradient in zip(parameters, self._gradients, strict=True):
            parameter.grad = gradient.view_as(parameter)

    def _update(self, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        loss = self._step_loss(inputs, targets)
        self._flat.zero_()
        (loss / dist.get_world_size()).backward()
        dist.all_reduce(self._flat)
        norm = nn.utils.get_total_norm(self._gradients)
        # Fused AdamW reads these two, which exist for GradScaler: it divides the gradients by the
        # first, and does nothing if the second is set. So neither costs a pass or a host wait.
        self.optimizer.grad_scale = ((norm + 1e-6) / self._clip).clamp(min=1)  # type: ignore[attr-defined]
        self.optimizer.found_inf = (~norm.isfinite()).float()  # type: ignore[attr-defined]
        self.optimizer.step()
        return loss, norm

    def _get_state(self, parameter: nn.Parameter, key: str) -> Tensor:
        return self.optimizer.state[parameter][key]

    def _set_state(self, parameter: nn.Parameter, key: str, value: Tensor) -> None:
        self.optimizer.state[parameter][key].copy_(value)
