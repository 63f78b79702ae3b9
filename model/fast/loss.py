"""The output head and its cross-entropy, without ever holding a batch's full logits."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..layers.ops import upcast
from .jit import Jit

IGNORED = -1  # the target of a position that is not scored


def chunk_tokens(device: torch.device) -> int:
    """How many positions have logits at once: enough to keep the matrix units busy."""
    return 8192 if device.type == "cuda" else 1024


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
    """The scalar `value`, tied into autograd by gradients that are already worked out."""
    return _KnownGradients.apply(value, gradients, *inputs)


def _losses(products: Tensor, bias: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    # The bias joins in float32: near -12, where rare tokens sit, bf16 resolves only 0.06.
    log_probabilities = (upcast(products) + bias).log_softmax(-1)
    chosen = log_probabilities.gather(-1, targets.clamp(min=0)[:, None])[:, 0]
    return torch.where(targets == IGNORED, 0, -chosen), log_probabilities


def _losses_and_gradients(products: Tensor, bias: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
    losses, log_probabilities = _losses(products, bias, targets)
    # The probabilities, less one at the target. That entry is worked out apart, since rounding a
    # probability near one to bf16 first would leave nothing of the difference.
    d_logits = log_probabilities.exp_().mul_((targets != IGNORED)[:, None]).to(products.dtype)
    d_logits.scatter_(
        -1, targets.clamp(min=0)[:, None], (-losses).expm1()[:, None].to(d_logits.dtype)
    )
    return losses, d_logits, d_logits.sum(0, dtype=bias.dtype)


def _losses_and_margins(products: Tensor, bias: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    losses, log_probabilities = _losses(products, bias, targets)
    is_target = torch.arange(len(bias), device=bias.device) == targets[:, None]
    return losses, -losses - log_probabilities.masked_fill_(is_target, -torch.inf).amax(-1)


def summed_loss(features: Tensor, head: Tensor, bias: Tensor, targets: Tensor, jit: Jit) -> Tensor:
    """Cross-entropy summed over (tokens, width) features.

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


@torch.no_grad()
def scores(
    features: Tensor, head: Tensor, bias: Tensor, targets: Tensor, jit: Jit
) -> tuple[Tensor, Tensor]:
    """For each position, its loss, and the target's logit less the best of the others."""
    size = chunk_tokens(features.device)
    chunks = [
        jit(_losses_and_margins)(rows @ head.T, bias, row_targets)
        for rows, row_targets in zip(features.split(size), targets.split(size), strict=True)
    ]
    return torch.cat([losses for losses, _ in chunks]), torch.cat(
        [margins for _, margins in chunks]
    )
