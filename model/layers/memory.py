"""ZeroPoint's memory writes S ← λ·S + write ⊗ value and reads read·S, by token or by chunk.

Addresses are (batch, length, heads, slots), values (batch, length, heads, head_dim), the state
(batch, heads, slots, head_dim), and `log_decay` is ln λ, (heads, slots). Only the values may be in
bf16, in which λ would be 1 for any half-life past 256 tokens or so.
"""

from itertools import pairwise

import torch
from torch import Tensor

_SPAN = 2048  # joining chunks costs their number squared, so longer texts go span by span


def chunk_length(slots: int, head_dim: int) -> int:
    """Return how many tokens go together, so that their scores take no more room than a state.

    λ is at least 1/2, so λ^-64 is far from overflowing float32.
    """
    return 64 if slots * head_dim >= 64 * 64 else 32


def remember(
    write: Tensor, read: Tensor, value: Tensor, log_decay: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Return what each token reads, in the shape of `value`, and the state after the last."""
    length = value.shape[1]
    if length == 1:
        return _one_token(write, read, value, log_decay, state)
    in_whole_chunks = length - length % chunk_length(*state.shape[-2:])
    cuts, spans = sorted({*range(0, length, _SPAN), in_whole_chunks, length}), []
    for start, end in pairwise(cuts):
        addresses = write[:, start:end], read[:, start:end]
        recalled, state = _in_chunks(*addresses, value[:, start:end], log_decay, state)
        spans.append(recalled)
    return torch.cat(spans, dim=1), state


def _one_token(
    write: Tensor, read: Tensor, value: Tensor, log_decay: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    state = log_decay.exp()[..., None] * state + write[:, 0, :, :, None] * value[:, 0, :, None]
    return (read[:, 0, :, :, None] * state).sum(-2)[:, None], state


def _in_chunks(
    write: Tensor, read: Tensor, value: Tensor, log_decay: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Take all chunks at once: only the states between them depend on each other."""
    size, dtype = min(chunk_length(*state.shape[-2:]), value.shape[1]), value.dtype
    # Each becomes (batch, chunks, heads, size, ...).
    write, read, value = (x.unflatten(1, (-1, size)).transpose(2, 3) for x in (write, read, value))
    value = value.contiguous()  # or each product would make its own copy
    ages = torch.arange(1, size + 1, device=value.device)[:, None] * log_decay[:, None]
    over_a_chunk = size * log_decay
    # Token j reaches token i times λ^(i-j), which splits into a factor for each. In λ's gradient
    # the two nearly cancel, so this small product is never in bf16.
    read = read * ages.exp()
    scores = (read @ (write * (-ages).exp()).mT).tril()
    added = (write * (over_a_chunk[:, None] - ages).exp()).to(dtype).mT @ value
    before = _states_before(state, added, over_a_chunk)
    recalled = scores.to(dtype) @ value + read.to(dtype) @ before
    state = over_a_chunk.exp()[..., None] * before[:, -1] + added[:, -1]
    return recalled.transpose(2, 3).flatten(1, 2), state


def _states_before(state: Tensor, added: Tensor, log_decay: Tensor) -> Tensor:
    """Return the state that each chunk starts from, in the shape of what the chunks add."""
    terms = torch.cat([state[:, None].to(added.dtype), added[:, :-1]], dim=1)
    chunk = torch.arange(terms.shape[1], device=terms.device)
    lag = (chunk[:, None] - chunk).clamp(min=0)
    decays = (lag * log_decay[..., None, None]).exp().tril()  # (heads, slots, to, from)
    return torch.einsum("hstf,bfhsd->bthsd", decays.to(terms.dtype), terms)
