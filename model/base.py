"""What the trainer needs of an architecture."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from . import loss
from .jit import Jit, eager
from .ops import widened

Weights = dict[str, Tensor]


class LanguageModel(nn.Module, ABC):
    """A model whose parameters are kept apart from the weights that it computes with.

    Parameters have the names and shapes that are stored. `fold` fuses them into weights, so a
    training step pays for folding and casting once, however many micro-batches it has.
    """

    # Weights that are looked up or added, not multiplied, and so gain nothing from bf16.
    UNCAST = frozenset({"embedding", "head_bias"})

    vocab_size: int

    @abstractmethod
    def fold(self) -> Weights:
        """Differentiable weights, among them `head` (vocabulary, width) and `head_bias`."""

    @abstractmethod
    def features(self, weights: Weights, idx: Tensor, jit: Jit = eager) -> Tensor:
        """What the head reads, (batch, length, width), for token ids (batch, length)."""

    @abstractmethod
    def flops_per_token(self, context: int) -> int:
        """Of a forward and a backward pass."""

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
        weights = self.fold()
        return self.logits(weights, self.features(weights, idx))

    def logits(self, weights: Weights, features: Tensor) -> Tensor:
        return widened(features @ weights["head"].T) + weights["head_bias"]

    def summed_loss(self, weights: Weights, idx: Tensor, targets: Tensor, jit: Jit) -> Tensor:
        features = self.features(weights, idx, jit).flatten(0, 1)
        return loss.summed_loss(
            features, weights["head"], weights["head_bias"], targets.flatten(), jit
        )

    @torch.no_grad()
    def scores(
        self, weights: Weights, idx: Tensor, targets: Tensor, jit: Jit
    ) -> tuple[Tensor, Tensor]:
        """Each position's loss, and whether its likeliest token is right: (batch, length) both."""
        features = self.features(weights, idx, jit).flatten(0, 1)
        losses, hits = loss.scores(
            features, weights["head"], weights["head_bias"], targets.flatten(), jit
        )
        return losses.view_as(idx), hits.view_as(idx)
