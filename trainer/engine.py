"""What the loop needs of an engine."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from ..checkpoints.store import OPTIMIZER_FILE, WEIGHTS_FILE, Checkpoint
from ..model import LanguageModel
from .optimizers import STATE_KEYS
from .ranks import Ranks


class Engine(ABC):
    """Averages gradients, clips them and updates. Every rank must make every call."""

    def __init__(self, model: LanguageModel, optimizer: torch.optim.Optimizer) -> None:
        self.model, self.optimizer = model, optimizer

    @abstractmethod
    def _update(self, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]: ...

    @abstractmethod
    def _get_state(self, parameter: nn.Parameter, key: str) -> Tensor: ...

    @abstractmethod
    def _set_state(self, parameter: nn.Parameter, key: str, value: Tensor) -> None: ...

    def _adopt(self, parameter: nn.Parameter) -> None:  # noqa: B027
        """Take note that a parameter was changed in place."""

    def close(self) -> None:  # noqa: B027
        """Let go of what the engine holds of the process group."""

    def step(self, inputs: Tensor, targets: Tensor, lr: float) -> tuple[Tensor, Tensor]:
        """This rank's loss, and the gradient's norm before clipping.

        Where that norm is not finite, the optimizer has left the weights and its state alone.
        """
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        loss, norm = self._update(inputs, targets)
        for parameter in self.model.project():
            self._adopt(parameter)
        return loss.detach(), norm

    def state(self) -> Iterator[tuple[str, str, Tensor]]:
        """(file, name, whole tensor), one at a time so that ZeRO never holds them all."""
        for name, parameter in self.model.named_parameters():
            yield WEIGHTS_FILE, name, parameter.detach()
            for key in STATE_KEYS:
                yield OPTIMIZER_FILE, f"{name}.{key}", self._get_state(parameter, key)

    def load_optimizer(self, checkpoint: Checkpoint | None, ranks: Ranks) -> None:
        """From the lead's checkpoint, one tensor at a time."""
        for name, parameter in self.model.named_parameters():
            for key in STATE_KEYS:
                stored = checkpoint.tensors[OPTIMIZER_FILE][f"{name}.{key}"] if checkpoint else None
                shape = () if key == "step" else parameter.shape
                self._set_state(parameter, key, ranks.spread(stored, shape, parameter.dtype))
