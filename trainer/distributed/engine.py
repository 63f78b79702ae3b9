"""What the loop needs of an engine."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ...checkpoints.store import OPTIMIZER_FILE, WEIGHTS_FILE, Checkpoint
from ..config.job import Job
from ..optim.adamw import STATE_KEYS, make_adamw
from ..step import StepLoss
from .hardware import PRECISIONS, keep_freed_memory
from .ranks import Ranks


@dataclass(frozen=True)
class Gradient:
    """What a backward pass found. It is the same on every rank."""

    loss: float
    norm: float  # before clipping

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.norm)


class Engine(ABC):
    """Averages gradients, clips them and updates. Every rank must make every call."""

    def __init__(self, step_loss: StepLoss, job: Job, ranks: Ranks) -> None:
        if ranks.device.type == "cpu":
            keep_freed_memory()
        self.step_loss, self.model, self.ranks = step_loss, step_loss.model, ranks
        self.optimizer, self._clip = make_adamw(self.model, job.optimizer), job.train.clip
        self.wire = PRECISIONS[step_loss.dtype] if job.engine.wire == "auto" else job.engine.wire

    @abstractmethod
    def _backward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """Sum the ranks' gradients, and return this rank's share of the loss."""

    @abstractmethod
    def _own_gradients(self) -> list[Tensor]:
        """Return the parts of the summed gradient that this rank alone counts in the norm."""

    @abstractmethod
    def _step(self) -> None: ...

    @abstractmethod
    def gradient_of(self, parameter: nn.Parameter) -> Tensor:
        """Whole, averaged and not clipped. Only between `backward` and `update`."""

    @abstractmethod
    def _get_state(self, parameter: nn.Parameter, key: str) -> Tensor: ...

    @abstractmethod
    def _set_state(self, parameter: nn.Parameter, key: str, value: Tensor) -> None: ...

    def _state_keys(self, parameter: nn.Parameter) -> Iterable[str]:
        return STATE_KEYS

    def _adopt(self, parameter: nn.Parameter) -> None:  # noqa: B027
        """Take note that a parameter was changed in place."""

    def close(self) -> None:  # noqa: B027
        """Let go of what the engine holds of the process group."""

    def backward(self, batch: Tensor) -> Gradient:
        """From the global batch: inputs and targets, (2, rows, context)."""
        share = self._backward(*batch).detach()
        own = nn.utils.get_total_norm(self._own_gradients() or share.new_zeros(1))
        loss, norm = torch.stack([share, own]).tolist()  # the step's one wait
        loss, square = self.ranks.all_reduce([loss, norm**2])
        return Gradient(loss, math.sqrt(square))

    def update(self, gradient: Gradient, lr: float) -> None:
        """If the gradient is not finite, drop it and change nothing."""
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        # Fused AdamW reads two attributes that exist for GradScaler. It divides the gradients by
        # the first, so clipping costs no pass of its own, and does nothing if the second is set.
        excess = self._excess(gradient)
        for name, value in (("grad_scale", excess), ("found_inf", not gradient.is_finite)):
            setattr(self.optimizer, name, torch.full((), float(value), device=self.ranks.device))
        self._step()
        if gradient.is_finite:
            for parameter in self.model.project():
                self._adopt(parameter)

    def _excess(self, gradient: Gradient) -> float:
        """What clipping divides the gradient by."""
        return max(1, (gradient.norm + 1e-6) / self._clip) if gradient.is_finite else 1

    def state(self) -> Iterator[tuple[str, str, Tensor]]:
        """(file, name, whole tensor), one at a time so that ZeRO never holds them all.

        Every rank must go through them, and only the lead's hold the values.
        """
        for name, parameter in self.model.named_parameters():
            yield WEIGHTS_FILE, name, parameter.detach()
            for key in self._state_keys(parameter):
                yield OPTIMIZER_FILE, f"{name}.{key}", self._get_state(parameter, key)

    def load_optimizer(self, checkpoint: Checkpoint | None) -> None:
        """From the lead's checkpoint, one tensor at a time."""
        for name, parameter in self.model.named_parameters():
            for key in self._state_keys(parameter):
                stored = checkpoint.tensors[OPTIMIZER_FILE][f"{name}.{key}"] if checkpoint else None
                shape = () if key == "step" else parameter.shape
                self._set_state(
                    parameter, key, self.ranks.broadcast(stored, shape, parameter.dtype)
                )
