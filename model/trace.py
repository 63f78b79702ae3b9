"""A forward pass that is kept, so that each intervention redoes only what it can change."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .base import Carry, Edit, LanguageModel, SlotHook, unhooked
from .fast.folding import Weights
from .fast.jit import eager


class Trace:
    """Each method returns what the head reads at the `read` positions, (positions, width).

    They run the model's own layers, and change neither the model nor the trace.
    """

    @torch.no_grad()
    def __init__(self, model: LanguageModel, weights: Weights, idx: Tensor, read: Tensor) -> None:
        self.model, self.weights, self._read = model, weights, read.nonzero(as_tuple=True)
        self._depth = len(model.layers)
        carry = model.embed(weights, idx, eager, unhooked, 0)
        self.slots, self._before = [carry[0]], {}
        for k in range(1, self._depth + 1):
            self._before[k] = carry
            self.slots.append(model.write(weights, k, carry, eager, None))
            if k < self._depth:
                carry = model.mix(weights, k, carry, self.slots[k], eager)

    def head(self, layer: int, head: int) -> Tensor:
        """Its output, (batch, length, head_dim)."""
        self.model.check_head(layer, head)
        return self.model.by_head(self.slots[layer])[:, :, head]

    def edited(self, edits: Sequence[Edit] = (), direct: bool = False) -> Tensor:
        """With heads replaced. If `direct`, later layers' heads do not get to react."""
        hook = self.model.editing(edits)
        first = min((layer for layer, _, _ in edits), default=self._depth)
        last_kept = self._depth if direct else first
        return self._rerun(first, self._before[first], self.weights, hook, last_kept)

    def with_weights(self, weights: Weights, first: int = 1) -> Tensor:
        """With weights that differ only in layer `first` and later ones."""
        return self._rerun(first, self._before[first], weights, unhooked, first - 1)

    def with_stream(self, k: int, stream: Tensor) -> Tensor:
        """Rerun a slot-stack with this as the output of layer k."""
        if k == self._depth:
            return self.model.read_out(self.weights, (stream[self._read],), eager)
        return self._rerun(k + 1, (stream, *self._before[k + 1][1:]), self.weights, unhooked, k)

    @torch.no_grad()
    def _rerun(
        self, first: int, carry: Carry, weights: Weights, hook: SlotHook, last_kept: int
    ) -> Tensor:
        # Once no more slots are to be written, positions no longer see each other.
        narrow_from = first if last_kept == self._depth else self._depth
        if first < narrow_from:
            carry = tuple(part.clone() for part in carry)  # a layer may write into its carry
        for k in range(first, self._depth + 1):
            is_kept = k <= last_kept
            slot = hook(
                k, self.slots[k] if is_kept else self.model.write(weights, k, carry, eager, None)
            )
            if k == narrow_from:
                carry = tuple(part[self._read][None] for part in carry)
            slot = slot[self._read][None] if k >= narrow_from else slot
            carry = self.model.mix(weights, k, carry, slot, eager)
        return self.model.read_out(weights, carry, eager)[0]
