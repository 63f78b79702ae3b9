"""A dump shows what the model does on a few fixed validation sequences, and how it moved."""

from typing import Any

import torch
from torch import Tensor

from ...model.statistics import activation_means, l2_norm, value_overlaps
from ..distributed.engine import Engine
from ..validation import Validator

Dump = dict[str, Any]

_MICRO_BATCH_TOKENS = 2048  # a dump is not compiled, and must still need less memory than a step


def gradient_norms(engine: Engine) -> Dump:
    """Measure each parameter's gradient. Call it before the update."""
    model = engine.model
    norms = {name: l2_norm(engine.gradient_of(each)) for name, each in model.named_parameters()}
    return {"gradient_norms": norms} | model.gradient_statistics(engine.gradient_of)


class Diagnostics:
    """All ranks make each call. Nothing here writes to the weights or the gradients."""

    def __init__(self, engine: Engine, validator: Validator, sequences: int) -> None:
        self._engine, self._validator = engine, validator
        rows, split = validator.text[:, :sequences].long(), engine.step_loss.split
        self._tokens = rows[0].numel()
        mine = rows[:, split.rank :: split.world_size]
        at_once = min(split.micro_batch, max(1, _MICRO_BATCH_TOKENS // rows.shape[2]))
        self._micro_batches = mine.split(at_once, dim=1) if mine.numel() else ()

    def before_update(self) -> None:
        self._gradients = gradient_norms(self._engine)
        parameters = self._engine.model.named_parameters() if self._engine.ranks.is_rank0 else ()
        self._before = {name: each.detach().to("cpu", copy=True) for name, each in parameters}

    def dump(self, step: int) -> Dump:
        """Describe the model after the update. The result is whole only on rank 0."""
        model = self._engine.model
        now = model.state_dict()
        moved = {name: l2_norm(now[name] - old.to(now[name])) for name, old in self._before.items()}
        self._before.clear()
        means = self._activation_means()
        squares = means.pop("squares")
        return {
            "step": step,
            "loss": self._loss(),
            "slot_rms": squares.mean(dim=1).sqrt().tolist(),
            "head_rms": squares[1:].sqrt().tolist(),
            "slot_gradient_rms": means.pop("gradient_squares").sqrt().tolist(),
            "value_overlap": value_overlaps(model),
            "random_value_overlap": model.config.head_dim / model.config.width,
            **self._gradients,
            "update_norms": moved,
            "probes": self._validator.probes(),
            **model.diagnostics(means, self._loss),
        }

    def _activation_means(self) -> dict[str, Tensor]:
        model, dtype = self._engine.model, self._engine.step_loss.dtype
        parts = [
            {
                name: mean.cpu().double() * (inputs.numel() / self._tokens)
                for name, mean in activation_means(model, inputs, targets, dtype).items()
            }
            for inputs, targets in self._micro_batches
        ]
        parts = [each for of_rank in self._engine.ranks.all_gather(parts) for each in of_rank]
        return {name: torch.stack([each[name] for each in parts]).sum(0) for name in parts[0]}

    def _loss(self) -> float:
        model = self._engine.model
        with model.autocast(self._engine.step_loss.dtype):
            mine = sum(model.scores(*rows)[0].double().sum().item() for rows in self._micro_batches)
        return self._engine.ranks.all_reduce([mine])[0] / self._tokens
