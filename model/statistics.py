"""These statistics can be taken of any model, from its weights or on some text."""

import math
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from .base import LanguageModel
from .layers.norms import upcast
from .scoring import cross_entropy, in_chunks


def l2_norm(tensor: Tensor) -> float:
    # Rows first: one long float32 sum loses digits on a CPU.
    return tensor.norm(dim=-1).double().norm().item()


def rank_correlation(a: Sequence[float], b: Sequence[float]) -> float:
    """Return Spearman's correlation, or NaN if either side is constant."""
    from scipy import stats

    with warnings.catch_warnings(action="ignore"):
        return float(stats.spearmanr(a, b).statistic) if len(a) > 1 else math.nan


def activation_means(
    model: LanguageModel, idx: Tensor, targets: Tensor, dtype: torch.dtype
) -> dict[str, Tensor]:
    """Average the slots' squares, their gradients' and the model's own figures over the tokens."""

    def loss_gradient(rows: Tensor, wanted: Tensor) -> Tensor:
        with model.autocast(dtype):
            loss = cross_entropy(model.unembed(rows), wanted)[0].sum()
        return torch.autograd.grad(loss, rows)[0]

    names = [name for name in model.hook_names() if not name.endswith("hook_pattern")]
    with model.caching(names) as activations, model.autocast(dtype):
        features = model.features(idx)
    slots = [activations[name] for name in model.slot_names()]
    d_features = torch.cat([loss_gradient(*chunk) for chunk in in_chunks(features, targets)])
    gradients = torch.autograd.grad(features, slots, d_features.view_as(features))
    with torch.no_grad(), model.autocast(dtype):
        squares = [model.by_head(upcast(slot)).square().mean((0, 1, 3)) for slot in slots]
        gradient_squares = [upcast(each).square().sum(-1).mean() for each in gradients]
        return {
            "squares": torch.stack(squares),  # (slots, heads)
            "gradient_squares": torch.stack(gradient_squares),
            **model.activation_means(activations),
        }


@torch.no_grad()
def value_overlaps(model: LanguageModel) -> list[float | None]:
    """Measure how far each layer's heads share their value subspaces, on average over pairs.

    A pair's figure is the mean squared cosine of the principal angles: 0 for orthogonal
    subspaces, 1 for equal ones, and head_dim / width for random ones.
    """
    heads, head_dim = model.config.heads, model.config.head_dim

    def overlap(matrix: Tensor | None) -> float | None:
        if matrix is None or heads == 1:
            return None
        values = matrix.unflatten(0, (heads, head_dim))
        bases = torch.linalg.qr(values.mT).Q.mT.flatten(0, 1)  # (heads * head_dim, width)
        return ((bases @ bases.T).square().sum().item() / head_dim - heads) / (heads * (heads - 1))

    return [overlap(layer.value_matrix()) for layer in model.layers]
