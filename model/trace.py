"""A trace keeps a forward pass, so that each intervention redoes only what it can change."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .base import Edit, LanguageModel
from .layers.base import State


class Trace:
    """A trace runs the model's own layers, and returns features at the `read` positions alone."""

    @torch.no_grad()
    def __init__(self, model: LanguageModel, idx: Tensor, read: Tensor) -> None:
        self.model, self._read = model, read.nonzero(as_tuple=True)
        self._depth = len(model.layers)
        # By layer, from 1: what it was given, and what its heads made of that.
        self.states: dict[int, State] = {}
        self.slots: dict[int, Tensor] = {}
        state = model.initial_state(model.hook_embed(model.embed(idx, 0)))
        for k, layer in enumerate(model.layers, start=1):
            self.states[k], self.slots[k] = state, layer.attend(state, None)
            if k < self._depth:
                state = layer.mix(state, layer.hook_slot(self.slots[k]))

    def head(self, layer: int, head: int) -> Tensor:
        """Return one head's output, (batch, length, head_dim)."""
        self.model.check_head(layer, head)
        return self.model.by_head(self.slots[layer])[:, :, head]

    def edited(self, edits: Sequence[Edit] = (), direct: bool = False) -> Tensor:
        """Rerun with some heads' outputs replaced."""
        with self.model.editing(edits):
            return self.rerun(min((k for k, _, _ in edits), default=self._depth), direct)

    @torch.no_grad()
    def rerun(self, first: int, direct: bool = False) -> Tensor:
        """Go on from layer `first`'s slot, with the hooks and weights that the model now has.

        If `direct`, later layers' heads do not get to react. The result is (positions, width).
        """
        # Once no layer is left to attend, the positions that are not read no longer matter.
        narrow_from = first if direct else self._depth
        state = self.states[first]
        for k, layer in list(enumerate(self.model.layers, start=1))[first - 1 :]:
            is_kept = direct or k == first
            slot = layer.hook_slot(self.slots[k] if is_kept else layer.attend(state, None))
            if k == narrow_from:
                state = tree_map_only(Tensor, self._narrow, state)
            state = layer.mix(state, self._narrow(slot) if k >= narrow_from else slot)
        return self.model.read_out(state)[0]

    def _narrow(self, values: Tensor) -> Tensor:
        return values[self._read][None]
