"""The output head and its cross-entropy are computed without holding a batch's full logits."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..layers.norms import upcast
from ..scoring import IGNORED, chunk_tokens, cross_entropy, in_chunks, losses_and_margins
from .jit import Jit


class _KnownGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, gradients: Sequence[Tensor], *inputs: Tensor) -> Tensor:
        ctx.gradients = gradients
        return value.clone()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.gradients
        del ctx.gradients  # scaled in place, so a second backward pass must fail
        return None, None, *(gradient.mul_(scale) for gradient in gradients)


def with_gradients(value: Tensor, inputs: Sequence[Tensor], gradients: Sequence[Tensor]) -> Tensor:
    """Tie the scalar `value` into autograd, by gradients that are already worked out."""
    return _KnownGradients.apply(value, gradients, *inputs)


def _logits(products: Tensor, bias: Tensor) -> Tensor:
    # The bias joins in float32: near -12, where rare tokens sit, bf16 resolves only 0.06.
    return upcast(products) + bias


def _losses_and_gradients(products: Tensor, bias: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
    losses, log_probabilities = cross_entropy(_logits(products, bias), targets)
    # The probabilities, less one at the target. That entry is worked out apart, since rounding a
    # probability near one to bf16 first would leave nothing of the difference.
    d_logits = log_probabilities.exp_().mul_((targets != IGNORED)[:, None]).to(products.dtype)
    d_logits.scatter_(
        -1, targets.clamp(min=0)[:, None], (-losses).expm1()[:, None].to(d_logits.dtype)
    )
    return losses, d_logits, d_logits.sum(0, dtype=bias.dtype)


def _scores(products: Tensor, bias: Tensor, targets: Tensor) -> Tensor:
    return losses_and_margins(_logits(products, bias), targets)


def summed_loss(features: Tensor, head: Tensor, bias: Tensor, targets: Tensor, jit: Jit) -> Tensor:
    """Sum the cross-entropy over (tokens, width) features.

    Each chunk's gradients are taken while its logits exist, so none is computed twice.
    """
    size = chunk_tokens(features.device)
    with torch.no_grad():
        total = bias.new_zeros(())
        d_features, d_head = torch.empty_like(features), torch.empty_like(head)
        d_bias = torch.zeros_like(bias)
        for start in range(0, len(features), size):
            rows = slice(start, start + size)
            losses, d_logits, d_chunk_bias = jit(_losses_and_gradients)(
                features[rows] @ head.T, bias, targets[rows]
            )
            total += losses.sum()
            d_bias += d_chunk_bias
            torch.mm(d_logits, head, out=d_features[rows])
            d_head.addmm_(d_logits.T, features[rows], beta=1 if start else 0)
    return with_gradients(total, (features, head, bias), (d_features, d_head, d_bias))


def scores(features: Tensor, head: Tensor, bias: Tensor, targets: Tensor, jit: Jit) -> Tensor:
    """Return each position's loss and margin, (2, tokens)."""
    chunks = in_chunks(features, targets)
    return torch.cat([jit(_scores)(rows @ head.T, bias, wanted) for rows, wanted in chunks], dim=1)
