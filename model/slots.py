"""The slot stack: every gate reads all earlier slots, and none of them is ever concatenated."""

from typing import Any

import torch
from torch import Tensor


class SlotStack:
    """Slots side by side in one (tokens, capacity * width) buffer, whose prefix gates read."""

    def __init__(self, like: Tensor, capacity: int) -> None:
        tokens, width = like.flatten(0, -2).shape
        self._buffer = like.new_empty(tokens, capacity * width)
        self._history = like.new_empty(tokens, 0)

    def push_and_gate(self, slot: Tensor, gate: Tensor) -> Tensor:
        """Add a slot, and return `concat(all slots so far) @ gate.T`."""
        self._history, gated = _PushAndGate.apply(
            self._history, slot.flatten(0, -2), gate, self._buffer
        )
        return gated.view(slot.shape)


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
