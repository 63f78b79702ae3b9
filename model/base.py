"""What the trainer needs of an architecture."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from . import loss
from .attention import AttentionConfig, KeyValues
from .jit import Jit, eager
from .ops import widened

Weights = dict[str, Tensor]
# Is shown each slot as it is written, with its number, and returns the one to go on with.
SlotHook = Callable[[int, Tensor], Tensor]


def unhooked(_: int, slot: Tensor) -> Tensor:
    return slot


class LanguageModel(nn.Module, ABC):
    """A model whose parameters are kept apart from the weights that it computes with.

    Parameters have the names and shapes that are stored. `fold` fuses them into weights, so a
    training step pays for folding and casting once, however many micro-batches it has.
    Layers count from 1 and heads from 0.
    """

    # Weights that are looked up or added, not multiplied, and so gain nothing from bf16.
    UNCAST = frozenset({"embedding", "head_bias"})

    embedding: nn.Parameter  # (vocabulary, width), and tied to the head
    final_gain: nn.Parameter
    layers: nn.ModuleList  # each with a `fold` of its own

    def __init__(self, config: AttentionConfig, vocab_size: int) -> None:
        super().__init__()
        self.config, self.vocab_size = config, vocab_size

    @abstractmethod
    def fold(self) -> Weights:
        """Differentiable weights. An architecture adds `head_bias` to these."""
        weights = {"embedding": self.embedding, "head": self.embedding * self.final_gain}
        layer: Any
        for number, layer in enumerate(self.layers, start=1):
            weights |= {f"{number}.{name}": weight for name, weight in layer.fold().items()}
        return weights

    @abstractmethod
    def features(
        self,
        weights: Weights,
        idx: Tensor,
        jit: Jit = eager,
        hook: SlotHook = unhooked,
        past: Sequence[KeyValues] | None = None,
    ) -> Tensor:
        """What the head reads, (batch, length, width), for token ids (batch, length)."""

    def flops_per_token(self, context: int) -> int:
        # Two for each multiply-add, forward and twice backward. Causal attention does half of
        # the two context-long products. The embedding counts once, as the head.
        in_matrices = sum(weight.numel() for weight in self.parameters() if weight.ndim == 2)
        return 6 * in_matrices + 6 * len(self.layers) * self.config.width * context

    def start_from_prior(self, log_frequencies: Tensor) -> None:
        """Take in the training text's unigram distribution, if the architecture uses it."""

    def project(self) -> list[nn.Parameter]:
        """Restore constraints after an optimizer step, and return the parameters that moved."""
        return []

    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters())

    @torch.no_grad()
    def weights(self, dtype: torch.dtype) -> Weights:
        """The folded weights in the compute type, cut loose from the parameters."""
        return {
            name: weight.detach() if name in self.UNCAST else weight.detach().to(dtype)
            for name, weight in self.fold().items()
        }

    def forward(self, idx: Tensor) -> Tensor:
        """Logits, (batch, length, vocabulary)."""
        return self._hooked_logits(idx, unhooked)

    def run(self, idx: Tensor, keep_slots: bool = False) -> tuple[Tensor, list[Tensor]]:
        """Logits and, on request, the slots: 0 is the embedding and k is what layer k wrote."""
        slots = []

        def keep(_: int, slot: Tensor) -> Tensor:
            if keep_slots:
                slots.append(slot)
            return slot

        return self._hooked_logits(idx, keep), slots

    def intervene(self, idx: Tensor, edits: Sequence[tuple[int, int, Tensor | None]]) -> Tensor:
        """Logits with heads' outputs replaced.

        An edit is (layer, head, value). The value broadcasts to (batch, length, head_dim), and
        None zeroes the head.
        """
        config = self.config
        for layer, head, _ in edits:
            if not (1 <= layer <= len(self.layers) and 0 <= head < config.heads):
                raise ValueError(
                    f"there is no head {head} in layer {layer}: layers are 1 to {len(self.layers)} "
                    f"and heads 0 to {config.heads - 1}"
                )

        def edit(number: int, slot: Tensor) -> Tensor:
            for layer, head, value in edits:
                if layer == number:
                    slot = slot.clone()
                    heads = slot.unflatten(-1, (config.heads, config.head_dim))
                    heads[:, :, head] = 0 if value is None else value
            return slot

        return self._hooked_logits(idx, edit)

    def _hooked_logits(self, idx: Tensor, hook: SlotHook) -> Tensor:
        weights = self.fold()
        return self.logits(weights, self.features(weights, idx, hook=hook))

    def logits(self, weights: Weights, features: Tensor) -> Tensor:
        return widened(features @ weights["head"].T) + weights["head_bias"]

    def summed_loss(
        self, weights: Weights, idx: Tensor, targets: Tensor, jit: Jit, hook: SlotHook = unhooked
    ) -> Tensor:
        features = self.features(weights, idx, jit, hook).flatten(0, 1)
        return loss.summed_loss(
            features, weights["head"], weights["head_bias"], targets.flatten(), jit
        )

    @torch.no_grad()
    def scores(
        self, weights: Weights, idx: Tensor, targets: Tensor, jit: Jit
    ) -> tuple[Tensor, Tensor]:
        """Each position's loss, and the target's lead over its best rival: (batch, length) both."""
        features = self.features(weights, idx, jit).flatten(0, 1)
        losses, margins = loss.scores(
            features, weights["head"], weights["head_bias"], targets.flatten(), jit
        )
        return losses.view_as(idx), margins.view_as(idx)
