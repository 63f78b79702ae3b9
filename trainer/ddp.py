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
from .ranks import Ranks
from .step import StepLoss


class DDPEngine(Engine):
    def __init__(
        self, step_loss: StepLoss, optimizer: torch.optim.Optimizer, clip: float, ranks: Ranks
    ) -> None:
        super().__init__(step_loss, optimizer, clip, ranks)
        fill_state(optimizer)
        parameters = list(self.model.parameters())
        self._flat = parameters[0].new_zeros(self.model.parameter_count())
        self._gradients = self._flat.split([parameter.numel() for parameter in parameters])
        for parameter, gradient in zip(parameters, self._gradients, strict=True):
            parameter.grad = gradient.view_as(parameter)

    def _backward(self, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        loss = self.step_loss(inputs, targets)
        self._flat.zero_()
        (loss / self.ranks.count).backward()
        dist.all_reduce(self._flat)
        return loss, nn.utils.get_total_norm(self._gradients)

    def _step(self) -> None:
        self.optimizer.step()

    def gradient_of(self, parameter: nn.Parameter) -> Tensor:
        assert parameter.grad is not None
        return parameter.grad

    def _get_state(self, parameter: nn.Parameter, key: str) -> Tensor:
        return self.optimizer.state[parameter][key]

    def _set_state(self, parameter: nn.Parameter, key: str, value: Tensor) -> None:
        self.optimizer.state[parameter][key].copy_(value)
