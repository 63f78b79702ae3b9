"""What the trainer and the analyses need of an architecture."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from .config import ModelConfig
from .fast import loss
from .fast.folding import Part, Weights
from .fast.jit import Jit, eager
from .layers.attention import LayerCache
from .layers.ops import upcast

# All that passes from one layer to the next, each (batch, length, ...). The first is the stream.
Carry = tuple[Tensor, ...]
# Is shown each slot as it is written, with its number, and returns the one to go on with.
SlotHook = Callable[[int, Tensor], Tensor]
# (layer, head, value). The value broadcasts to (batch, length, head_dim); None zeroes the head.
Edit = tuple[int, int, Tensor | None]


def unhooked(_: int, slot: Tensor) -> Tensor:
    return slot


class LanguageModel(nn.Module, ABC):
    """A model whose parameters are kept apart from the weights that it computes with.

    Parameters have the names and shapes that are stored. `fold` fuses them into weights, so a
    training step pays for folding and casting once, however many micro-batches it has.

    Layer k first `write`s slot k, its heads' outputs side by side, and then `mix`es that into the
    carry, position by position. Layers count from 1 and heads from 0.
    """

    # Weights that are looked up or added, not multiplied, and so gain nothing from bf16.
    UNCAST = frozenset({"embedding", "head_bias"})

    embedding: nn.Parameter  # (vocabulary, width)
    layers: nn.ModuleList

    def __init__(self, config: ModelConfig, vocab_size: int) -> None:
        super().__init__()
        self.config, self.vocab_size = config, vocab_size

    @abstractmethod
    def ends(self, parameters: Weights) -> list[Part]:
        """Group the parameters outside the layers, which give `embedding`, `head` and `head_bias`.

        The head is (vocabulary, width).
        """

    @abstractmethod
    def fold_layer(self, p: Weights) -> Weights:
        """Return a layer's weights, from its parameters by their names within the layer."""

    @abstractmethod
    def embed(
        self, weights: Weights, idx: Tensor, jit: Jit, hook: SlotHook, position: int
    ) -> Carry:
        """What layer 1 starts from, for ids that begin at `position`. The hook gets slot 0."""

    @abstractmethod
    def write(
        self, weights: Weights, k: int, carry: Carry, jit: Jit, past: LayerCache | None
    ) -> Tensor:
        """Slot k, (batch, length, width). Only here do positions see each other."""

    @abstractmethod
    def mix(self, weights: Weights, k: int, carry: Carry, slot: Tensor, jit: Jit) -> Carry: ...

    @abstractmethod
    def read_out(self, weights: Weights, carry: Carry, jit: Jit) -> Tensor:
        """Return what the head reads, from the last layer's carry."""

    def features(
        self,
        weights: Weights,
        idx: Tensor,
        jit: Jit = eager,
        hook: SlotHook = unhooked,
        past: Sequence[LayerCache] | None = None,
    ) -> Tensor:
        """What the head reads, (batch, length, width), for token ids (batch, length)."""
        carry = self.embed(weights, idx, jit, hook, past[0].length if past else 0)
        for k in range(1, len(self.layers) + 1):
            slot = hook(k, self.write(weights, k, carry, jit, past[k - 1] if past else None))
            carry = self.mix(weights, k, carry, slot, jit)
        return self.read_out(weights, carry, jit)

    def parts(self) -> list[Part]:
        """Group all parameters for folding. A layer's weights are named like `1.qkv`."""
        outside: Weights = {n: p for n, p in self.named_parameters() if not n.startswith("layers.")}
        return self.ends(outside) + [
            Part(dict(layer.named_parameters()), self.fold_layer, prefix=f"{number}.")
            for number, layer in enumerate(self.layers, start=1)
        ]

    def fold(self) -> Weights:
        """Return all weights, differentiable and in the parameters' type."""
        return {
            part.prefix + name: weight
            for part in self.parts()
            for name, weight in part.fold(part.parameters).items()
        }

    def matrices(self) -> list[nn.Parameter]:
        """The layers' own: those that get weight decay, and Muon."""
        return [parameter for parameter in self.layers.parameters() if parameter.ndim == 2]

    def value_matrix(self, weights: Weights, k: int) -> Tensor:
        """What makes layer k's values, (width, width)."""
        return weights[f"{k}.qkv"][-self.config.width :]

    def flops_per_token(self, context: int) -> int:
        # Two for each multiply-add, forward and twice backward.
        in_matrices = self.embedding.numel() + sum(each.numel() for each in self.matrices())
        return 6 * (in_matrices + self._mixing_products(context))

    def _mixing_products(self, context: int) -> int:
        # Causal attention does half of two context-long products.
        return len(self.layers) * self.config.width * context

    @property
    def has_fixed_state(self) -> bool:
        """Whether it can generate without end, with no context to fill."""
        return False

    def readings(self, weights: Weights, slots: Sequence[Tensor]) -> dict[str, Tensor]:
        """Figures for diagnostics that only this architecture has, as means over the tokens."""
        return {}

    def start_from_prior(self, log_frequencies: Tensor) -> None:
        """Take in the training text's unigram distribution, if the architecture uses it."""

    def project(self) -> list[nn.Parameter]:
        """Restore constraints after an optimizer step, and return the parameters that moved."""
        return []

    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters())

    @torch.no_grad()
    def weights(self, dtype: torch.dtype) -> Weights:
        """Return all weights in the compute type, cut loose from the parameters."""
        return {
            name: weight
            for part in self.parts()
            for name, weight in part.weights(dtype, self.UNCAST, eager).items()
        }

    def forward(self, idx: Tensor) -> Tensor:
        """Logits, (batch, length, vocabulary)."""
        return self._hooked_logits(idx, unhooked)

    def run(
        self, idx: Tensor, keep_slots: bool = False, edits: Sequence[Edit] = ()
    ) -> tuple[Tensor, list[Tensor]]:
        """Logits and, on request, the slots: 0 is the embedding and k is what layer k wrote."""
        slots, edit = [], self.editing(edits)

        def keep(number: int, slot: Tensor) -> Tensor:
            slot = edit(number, slot)
            if keep_slots:
                slots.append(slot)
            return slot

        return self._hooked_logits(idx, keep), slots

    def intervene(self, idx: Tensor, edits: Sequence[Edit]) -> Tensor:
        """Logits with heads' outputs replaced."""
        return self._hooked_logits(idx, self.editing(edits))

    def check_head(self, layer: int, head: int) -> None:
        if layer not in range(1, len(self.layers) + 1) or head not in range(self.config.heads):
            raise ValueError(
                f"there is no head {head} in layer {layer}: layers are 1 to {len(self.layers)} "
                f"and heads 0 to {self.config.heads - 1}"
            )

    def by_head(self, slot: Tensor) -> Tensor:
        """A view, (..., heads, head_dim)."""
        return slot.unflatten(-1, (self.config.heads, self.config.head_dim))

    def editing(self, edits: Sequence[Edit]) -> SlotHook:
        for layer, head, _ in edits:
            self.check_head(layer, head)

        def edit(number: int, slot: Tensor) -> Tensor:
            if not (these := [each[1:] for each in edits if each[0] == number]):
                return slot
            heads = self.by_head(slot).clone()
            for head, value in these:
                try:
                    heads[:, :, head] = 0 if value is None else value
                except RuntimeError:
                    raise ValueError(
                        f"the value for head {head} of layer {number} has the wrong shape; it must "
                        f"broadcast to (batch, length, head_dim) = {tuple(heads[:, :, 0].shape)}"
                    ) from None
            return heads.flatten(-2)

        return edit

    def _hooked_logits(self, idx: Tensor, hook: SlotHook) -> Tensor:
        weights = self.fold()
        return self.logits(weights, self.features(weights, idx, hook=hook))

    def logits(self, weights: Weights, features: Tensor) -> Tensor:
        return upcast(features @ weights["head"].T) + weights["head_bias"]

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
