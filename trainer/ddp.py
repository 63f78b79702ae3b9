"""The `ddp` engine: plain data parallelism, with the whole optimizer on every rank.

It does without torch's wrapper. A step has one short backward pass, so there is nothing to overlap
with, and the wrapper regroups gradients after a launch's first step, which on three or more ranks
would round that step differently in a resumed run.
"""

from collections.abc import Iterable

import torch.distributed as dist
from torch import Tensor, nn

from .engine import Engine, Gradient
from .hardware import DTYPES
from .muon import Muon
from .optimizers import fill_state
from .ranks import Ranks
from .settings import Job
from .step import StepLoss


class DDPEngine(Engine):
    def __init__(self, step_loss: StepLoss, job: Job, ranks: Ranks) -> None:
        super().__init__(step_loss, job, ranks)
        fill_state(self.optimizer)
        matrices = self.model.matrices() if job.optimizer.name == "muon" else []
        self._muon = Muon(matrices, job.optimizer, step_loss.dtype, ranks)
        self._states = dict(self.optimizer.state) | self._muon.state
        self._wire = DTYPES[job.engine.wire]
        parameters = list(self.model.parameters())
        self._flat = parameters[0].new_zeros(self.model.parameter_count())
        self._gradients = self._flat.split([parameter.numel() for parameter in parameters])
        for parameter, gradient in zip(parameters, self._gradients, strict=True):
            parameter.grad = gradient.view_as(parameter)

    def _backward(self, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        loss = self.step_loss(inputs, targets)
        self._flat.zero_()
        (loss / self.ranks.count).backward()
        if self.ranks.count > 1:
            dist.all_reduce(sent := self._flat.to(self._wire))
            self._flat.copy_(sent)  # nothing to do in float32, where they are one tensor
        return loss, nn.utils.get_total_norm(self._gradients)

    def _step(self) -> None:
        self.optimizer.step()

    def update(self, gradient: Gradient, lr: float) -> None:
        if gradient.is_finite:
            self._muon.step(lr, self._excess(gradient))
        super().update(gradient, lr)

    def gradient_of(self, parameter: nn.Parameter) -> Tensor:
        assert parameter.grad is not None
        return parameter.grad

    def _state_keys(self, parameter: nn.Parameter) -> Iterable[str]:
        return self._states[parameter].keys()

    def _get_state(self, parameter: nn.Parameter, key: str) -> Tensor:
        return self._states[parameter][key]

    def _set_state(self, parameter: nn.Parameter, key: str, value: Tensor) -> None:
        self._states[parameter][key].copy_(value)
