"""Every gate reads all earlier slots from one buffer, so that none is ever concatenated."""

from typing import Any

import torch
from torch import Tensor

from .jit import Jit


def new_stack(like: Tensor, capacity: int) -> tuple[Tensor, Tensor]:
    """Return an empty history, and the buffer, (..., capacity * width), that it will lie in."""
    *positions, width = like.shape
    return like.new_empty(*positions, 0), like.new_empty(*positions, capacity * width)


def push_and_gate(
    history: Tensor, buffer: Tensor, slot: Tensor, gate: Tensor, jit: Jit
) -> tuple[Tensor, Tensor]:
    """Return the history with this slot added, and `that @ gate.T`."""
    history, slots, buffer = (each.flatten(0, -2) for each in (history, slot, buffer))
    history, gated = _PushAndGate.apply(history, slots, gate, buffer, jit)
    return history.unflatten(0, slot.shape[:-1]), gated.view(slot.shape)


class _PushAndGate(torch.autograd.Function):
    """The history is threaded through the layers only to carry its gradient back.

    That gradient is a single buffer too: each gate's matrix product adds its share in place.
    """

    @staticmethod
    def forward(
        ctx: Any, history: Tensor, slot: Tensor, gate: Tensor, buffer: Tensor, jit: Jit
    ) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        ctx.start = history.shape[1]
        # `.data` hides later writes from autograd, which cannot tell that they miss this prefix.
        history = buffer.data[:, : gate.shape[1]]
        jit(_copy)(history[:, ctx.start :].data, slot.data)
        ctx.save_for_backward(history.data, gate)
        return history.data, history @ gate.T

    @staticmethod
    def backward(ctx: Any, d_history: Tensor | None, d_gated: Tensor) -> tuple[Tensor | None, ...]:
        history, gate = ctx.saved_tensors
        d_history = d_gated @ gate if d_history is None else d_history.addmm_(d_gated, gate)
        d_gate = d_gated.T @ history
        return d_history[:, : ctx.start], d_history[:, ctx.start :], d_gate, None, None


def _copy(place: Tensor, slot: Tensor) -> None:
    place.copy_(slot)


def fan_out(slot: Tensor, readers: int, jit: Jit) -> tuple[Tensor, ...]:
    """Return the slot once for each reader, so that one kernel adds up their gradients.

    Autograd would add them in pairs, which moves up to three times the bytes and rounds each sum.
    """
    return _FanOut.apply(slot, readers, jit) if slot.requires_grad else (slot,) * readers


class _FanOut(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, slot: Tensor, readers: int, jit: Jit) -> tuple[Tensor, ...]:
        ctx.jit = jit
        return tuple(slot.view_as(slot) for _ in range(readers))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.jit(_total)(*gradients), None, None


def _total(first: Tensor, *others: Tensor) -> Tensor:
    return sum(others, first)
