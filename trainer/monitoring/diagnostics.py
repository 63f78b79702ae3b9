"""The periodic dump: what the model does on a few fixed validation sequences, and how it moved."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...model import DeltaLM
from ...model.fast.folding import Weights
from ...model.fast.jit import eager
from ...model.statistics import activation_means, value_overlaps, without
from ..distributed.engine import Engine
from ..validation import Validator

Dump = dict[str, Any]

_MICRO_BATCH_TOKENS = 2048  # a dump is not compiled, and must still need less memory than a step


def gradient_norms(engine: Engine) -> Dump:
    """By parameter and, for a slot-stack, by gate block. Call it before the update."""
    model = engine.model
    norms, blocks = {}, []
    for name, parameter in model.named_parameters():
        gradient = engine.gradient_of(parameter)
        norms[name] = _norm(gradient)
        if isinstance(model, DeltaLM) and name.endswith(".gate"):
            blocks.append([_norm(block) for block in gradient.split(model.config.width, dim=1)])
    return {"gradient_norms": norms} | ({"gate_block_gradient_norms": blocks} if blocks else {})


def _norm(tensor: Tensor) -> float:
    # Rows first: one long float32 sum loses digits on a CPU.
    return tensor.norm(dim=-1).double().norm().item()


class Diagnostics:
    """All ranks make each call. Nothing here writes to the weights or the gradients."""

    def __init__(self, engine: Engine, validator: Validator, sequences: int) -> None:
        self._engine, self._validator = engine, validator
        rows, split = validator.text[:, :sequences].long(), engine.step_loss.split
        self._tokens = rows[0].numel()
        mine = rows[:, split.rank :: split.world_size]
        at_once = min(split.micro_batch, max(1, _MICRO_BATCH_TOKENS // rows.shape[2]))
        self._passes = mine.split(at_once, dim=1) if mine.numel() else ()

    def before_update(self) -> None:
        self._gradients = gradient_norms(self._engine)
        parameters = self._engine.model.named_parameters() if self._engine.ranks.is_rank0 else ()
        self._before = {name: each.detach().to("cpu", copy=True) for name, each in parameters}

    def dump(self, step: int, keep_alive: Callable[[], object]) -> Dump:
        """After the update. It is whole only on the lead."""
        model = self._engine.model
        now = model.state_dict()
        moved = {name: _norm(now[name] - old.to(now[name])) for name, old in self._before.items()}
        self._before.clear()
        weights = model.weights(self._engine.step_loss.dtype)
        means = self._activation_means(weights)
        squares = means.pop("squares")
        dump = {
            "step": step,
            "loss": (loss := self._loss(weights)),
            "slot_rms": squares.mean(dim=1).sqrt().tolist(),
            "head_rms": squares[1:].sqrt().tolist(),
            "slot_gradient_rms": means.pop("gradient_squares").sqrt().tolist(),
            "value_overlap": value_overlaps(model),
            "random_value_overlap": model.config.head_dim / model.config.width,
            **self._gradients,
            "update_norms": moved,
            "probes": self._validator.probes(),
        }
        if isinstance(model, DeltaLM):
            norms = F.normalize(means.pop("block_norms"), p=1, dim=1)
            shares = [row[:k] for k, row in enumerate(norms.tolist(), start=1)]
            causal: list[list[float]] = [[] for _ in shares]
            for k, _, columns in model.gate_blocks():
                keep_alive()
                causal[k - 1].append(self._loss(without(weights, f"{k}.gate", columns)) - loss)
            dump |= {"norm_share": shares, "causal": causal, **_agreement(shares, causal)}
        return dump | {name: values.tolist() for name, values in means.items()}

    def _activation_means(self, weights: Weights) -> dict[str, Tensor]:
        parts = [
            {
                name: mean.cpu().double() * (rows[0].numel() / self._tokens)
                for name, mean in activation_means(self._engine.model, weights, *rows).items()
            }
            for rows in self._passes
        ]
        parts = [each for of_rank in self._engine.ranks.all_gather(parts) for each in of_rank]
        return {name: torch.stack([each[name] for each in parts]).sum(0) for name in parts[0]}

    def _loss(self, weights: Weights) -> float:
        model = self._engine.model
        losses = (model.scores(weights, rows[0], rows[1], eager)[0] for rows in self._passes)
        mine = sum(each.double().sum().item() for each in losses)
        return self._engine.ranks.all_reduce([mine])[0] / self._tokens


def _agreement(shares: list[list[float]], causal: list[list[float]]) -> Dump:
    """Spearman's correlation of the two, over all blocks and within each gate.

    The first gate is left out: its one share is 1 by definition.
    """
    from scipy import stats

    def correlation(a: list[float], b: list[float]) -> float:
        with warnings.catch_warnings(action="ignore"):  # a constant input gives NaN
            return float(stats.spearmanr(a, b).statistic) if len(a) > 1 else math.nan

    flat = ([value for row in rows[1:] for value in row] for rows in (shares, causal))
    return {
        "rank_correlation": correlation(*flat),
        "rank_correlation_by_gate": list(map(correlation, shares, causal)),
    }
