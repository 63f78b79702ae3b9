"""What can be read off a model on some text: sums over tokens, which add up over batches."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .base import LanguageModel, Weights
from .delta import DeltaLM
from .jit import eager
from .ops import widened


def activation_sums(
    model: LanguageModel, weights: Weights, idx: Tensor, targets: Tensor
) -> dict[str, Tensor]:
    slots: list[Tensor] = []

    def keep(_: int, slot: Tensor) -> Tensor:
        slots.append(slot.requires_grad_())
        return slot

    loss = model.summed_loss(weights, idx, targets, eager, keep)
    gradients = torch.autograd.grad(loss, slots)
    by_head = (-1, model.config.heads, model.config.head_dim)
    with torch.no_grad():
        sums = {
            # (slots, heads): the mean square of each head's part of each slot
            "squares": torch.stack(
                [widened(s).reshape(by_head).square().mean(2).sum(0) for s in slots]
            ),
            "gradient_squares": torch.stack([widened(g).square().sum() for g in gradients]),
        }
        if isinstance(model, DeltaLM):
            # (gates, slots): the length of what each block of each gate makes of its slot
            sums["block_norms"] = loss.new_zeros(len(model.layers), len(model.layers))
            for k, j, columns in gate_blocks(model):
                contribution = slots[j] @ weights[f"{k}.gate"][:, columns].T
                sums["block_norms"][k - 1, j] = widened(contribution).norm(dim=-1).sum()
    return sums


def gate_blocks(model: DeltaLM) -> Iterator[tuple[int, int, slice]]:
    """(layer k, slot j, the columns of gate k that read slot j)."""
    width = model.config.width
    for k in range(1, len(model.layers) + 1):
        for j in range(k):
            yield k, j, slice(j * width, (j + 1) * width)


def without_block(weights: Weights, k: int, columns: slice) -> Weights:
    gate = weights[f"{k}.gate"].clone()
    gate[:, columns] = 0
    return weights | {f"{k}.gate": gate}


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
        values = weights[f"{k}.qkv"].chunk(3)[2].unflatten(0, (heads, head_dim))
        bases = torch.linalg.qr(values.mT).Q.mT.flatten(0, 1)  # (heads * head_dim, width)
        between_heads = (bases @ bases.T).square().sum().item() / head_dim - heads
        overlaps.append(between_heads / (heads * (heads - 1)) if heads > 1 else None)
    return overlaps
