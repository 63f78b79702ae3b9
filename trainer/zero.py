"""The `deepspeed` engine: ZeRO 1 or 2, with the optimizer's state shared out among the ranks."""

import logging
import os
import warnings

import torch
from torch import Tensor, nn

from .engine import Engine
from .optimizers import fill_state
from .step import StepLoss

_BUCKET_ELEMENTS = 2**26  # DeepSpeed's default takes 2 GB


class ZeroEngine(Engine):
    def __init__(
        self, step_loss: StepLoss, optimizer: torch.optim.Optimizer, clip: float, stage: int
    ) -> None:
        super().__init__(step_loss.model, optimizer)
        os.environ["DS_ACCELERATOR"] = next(step_loss.parameters()).device.type
        import deepspeed

        deepspeed.utils.logger.setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", ".*all_gather_into_tensor", FutureWarning)
        # On CPU it would spend a minute building this, and leave a stale lock if it were killed.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        self._utils = deepspeed.utils
        self._engine, *_ = deepspeed.initialize(
            model=step_loss,
            optimizer=optimizer,
            # To DeepSpeed this is float32 with no accumulation: `StepLoss` sees to both.
            config={
                "train_micro_batch_size_per_gpu": 1,
                "gradient_clipping": clip,
                "timers": {"throughput": {"enabled": False}},
                "zero_optimization": {"stage": stage, "reduce_bucket_size": _BUCKET_ELEMENTS},
            },
        )
        # The optimizer's parameters are now this rank's part of each group, flattened.
        fill_state(optimizer)
        self._engine.optimizer._relink_hp_params_optimizer_state()

    def _update(self, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        loss = self._engine(inputs, targets)
        self._engine.backward(loss)
        self._engine.step()
        return loss, torch.as_tensor(self._engine.get_global_grad_norm())

    def _adopt(self, parameter: nn.Parameter) -> None:
        # The next update starts from a master copy, which would not see the change.
        self._utils.safe_set_full_fp32_param(parameter, parameter.detach())

    def _get_state(self, parameter: nn.Parameter, key: str) -> Tensor:
        if key == "step":
            return next(iter(self.optimizer.state.values()))["step"]
        return self._utils.safe_get_full_optimizer_state(parameter, key)

    def _set_state(self, parameter: nn.Parameter, key: str, value: Tensor) -> None:
        if key == "step":
            for state in self.optimizer.state.values():
                state["step"].copy_(value)
        else:
            self._utils.safe_set_full_optimizer_state(parameter, value, key)

    def close(self) -> None:
        self._engine.destroy()
