"""What can be read off any model, from its weights or on some text."""

import torch
from torch import Tensor

from .base import LanguageModel
from .fast.folding import Weights
from .fast.jit import eager
from .layers.ops import upcast


def activation_means(
    model: LanguageModel, weights: Weights, idx: Tensor, targets: Tensor
) -> dict[str, Tensor]:
    """Over the tokens."""
    slots: list[Tensor] = []

    def keep(_: int, slot: Tensor) -> Tensor:
        slots.append(slot.requires_grad_())
        return slot

    gradients = torch.autograd.grad(model.summed_loss(weights, idx, targets, eager, keep), slots)
    with torch.no_grad():
        squares = [model.by_head(upcast(slot)).square().mean((0, 1, 3)) for slot in slots]
        gradient_squares = [upcast(each).square().sum(-1).mean() for each in gradients]
        return {
            "squares": torch.stack(squares),  # (slots, heads)
            "gradient_squares": torch.stack(gradient_squares),
            **model.readings(weights, slots),
        }


def without(weights: Weights, name: str, columns: slice = slice(None)) -> Weights:
    """A copy in which these columns of one matrix are zero."""
    matrix = weights[name].clone()
    matrix[:, columns] = 0
    return weights | {name: matrix}


@torch.no_grad()
def value_overlaps(model: LanguageModel) -> list[float | None]:
    """For each layer, how far its heads' value subspaces coincide, on average over pairs.

    A pair's figure is the mean squared cosine of the principal angles: 0 for orthogonal
    subspaces, 1 for equal ones, and head_dim / width for random ones.
    """
    heads, head_dim = model.config.heads, model.config.head_dim
    weights = model.fold()
    overlaps: list[float | None] = []
    for k in range(1, len(model.layers) + 1):
        values = model.value_matrix(weights, k).unflatten(0, (heads, head_dim))
        bases = torch.linalg.qr(values.mT).Q.mT.flatten(0, 1)  # (heads * head_dim, width)
        between_heads = (bases @ bases.T).square().sum().item() / head_dim - heads
        overlaps.append(between_heads / (heads * (heads - 1)) if heads > 1 else None)
    return overlaps
