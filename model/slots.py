"""The slot stack: every gate reads all earlier slots, and none of them is ever concatenated."""

from typing import Any

import torch
from torch import Tensor


def new_stack(like: Tensor, capacity: int) -> tuple[Tensor, Tensor]:
    """A history of no slots yet, and the buffer, (..., capacity * width), that it will lie in."""
    *positions, width = like.shape
    return like.new_empty(*positions, 0), like.new_empty(*positions, capacity * width)


def push_and_gate(
    history: Tensor, buffer: Tensor, slot: Tensor, gate: Tensor
) -> tuple[Tensor, Tensor]:
    """The history with this slot added, and `that @ gate.T`."""
    history, slots, buffer = (each.flatten(0, -2) for each in (history, slot, buffer))
    history, gated = _PushAndGate.apply(history, slots, gate, buffer)
    return history.unflatten(0, slot.shape[:-1]), gated.view(slot.shape)


class _PushAndGate(torch.autograd.Function):
    """The history is threaded through the layers only to carry its gradient back.

    That gradient is a single buffer too: each gate's matrix product adds its share in place.
    """

    @staticmethod
    def forward(
        ctx: Any, history: Tensor, slot: Tensor, gate: Tensor, buffer: Tensor
    ) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        ctx.start = history.shape[1]
        # `.data` hides later writes from autograd, which cannot tell that they miss this prefix.
        history = buffer.data[:, : gate.shape[1]]
        history[:, ctx.start :] = slot
        ctx.save_for_backward(history.data, gate)
        return history.data, history @ gate.T

    @staticmethod
    def backward(ctx: Any, d_history: Tensor | None, d_gated: Tensor) -> tuple[Tensor | None, ...]:
        history, gate = ctx.saved_tensors
        d_history = d_gated @ gate if d_history is None else d_history.addmm_(d_gated, gate)
        return d_history[:, : ctx.start], d_history[:, ctx.start :], d_gated.T @ history, None
