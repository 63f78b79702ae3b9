"""The `ddp` engine is torch's DistributedDataParallel, with the whole optimizer on every rank."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.nn.parallel import DistributedDataParallel

from ..config.job import Job
from ..step import StepLoss
from .engine import Engine
from .ranks import Ranks


class DDPEngine(Engine):
    is_sharded = False

    def __init__(self, step_loss: StepLoss, job: Job, ranks: Ranks) -> None:
        super().__init__(step_loss, job, ranks)
        self._module: nn.Module = step_loss
        if ranks.world_size > 1:
            self._module = DistributedDataParallel(
                step_loss, init_sync=False, gradient_as_bucket_view=True
            )
            if self.wire == "bf16":
                self._module.register_comm_hook(None, bf16_compress_hook)
            # It regroups the gradients after its first backward pass. Were that pass a step, three
            # or more ranks would round it differently from the same step of an unbroken run.
            shape = 2, ranks.world_size, job.data.context
            self._backward(*torch.zeros(shape, dtype=torch.int32, device=ranks.device))

    def _backward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        self.model.zero_grad()
        loss = self._module(inputs, targets)
        (loss * self.ranks.world_size).backward()  # DDP averages what should add up
        return loss

    def _local_gradients(self) -> list[Tensor]:
        return list(map(self.gradient_of, self.model.parameters()))

    def _step(self) -> None:
        self.optimizer.step()

    def _skip(self) -> None:
        self.model.zero_grad()

    def gradient_of(self, parameter: nn.Parameter) -> Tensor:
        assert parameter.grad is not None
        return parameter.grad

    def _get_state(self, parameter: nn.Parameter) -> Iterable[tuple[str, Tensor]]:
        return self.optimizer.state[parameter].items()

    def _set_state(self, parameter: nn.Parameter, key: str, value: Tensor) -> None:
        self.optimizer.state[parameter][key] = value

    def close(self) -> None:
        super().close()
        self._module = self.step_loss
