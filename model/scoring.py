"""These functions score logits, (tokens, vocabulary), against their targets."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .layers.norms import upcast

IGNORED = -1  # the target of a position that is not scored


def chunk_tokens(device: torch.device) -> int:
    """Return how many positions have logits at once: enough to keep the matrix units busy."""
    return 8192 if device.type == "cuda" else 1024


def in_chunks(features: Tensor, targets: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Flatten the positions, and split them so that a batch's logits never exist all at once."""
    size = chunk_tokens(features.device)
    return zip(features.flatten(0, -2).split(size), targets.flatten().split(size), strict=True)


def cross_entropy(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return each position's loss, and the log probabilities that it comes from."""
    log_probabilities = upcast(logits).log_softmax(-1)
    chosen = log_probabilities.gather(-1, targets.clamp(min=0)[:, None])[:, 0]
    return torch.where(targets == IGNORED, 0, -chosen), log_probabilities


def losses_and_margins(logits: Tensor, targets: Tensor) -> Tensor:
    """Return each position's loss, and its target's logit less the best other: (2, tokens)."""
    losses, log_probabilities = cross_entropy(logits, targets)
    is_target = torch.arange(logits.shape[-1], device=logits.device) == targets[:, None]
    margins = -losses - log_probabilities.masked_fill_(is_target, -torch.inf).amax(-1)
    return torch.stack([losses, margins])
