"""ZeroPoint's memory: S ← λ·S + write ⊗ value, and then read·S. Two forms give the same result.

Addresses are (batch, length, heads, slots), values (batch, length, heads, head_dim), the state
(batch, heads, slots, head_dim), and `log_decay` is ln λ, (heads, slots).
"""

import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK = 32  # λ is at least 1/2, so λ^-31 is far from overflowing float32


def remember(
    write: Tensor, read: Tensor, value: Tensor, log_decay: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """What each token reads, in the shape of `value`, and the state after the last."""
    length = value.shape[1]
    if length == 1:
        return _one_token(write, read, value, log_decay, state)
    if length <= CHUNK or length % CHUNK == 0:
        return _in_chunks(write, read, value, log_decay, state)
    cut = [length - length % CHUNK]
    most, rest = zip(*(each.tensor_split(cut, 1) for each in (write, read, value)), strict=True)
    earlier, state = _in_chunks(most[0], most[1], most[2], log_decay, state)
    later, state = _in_chunks(rest[0], rest[1], rest[2], log_decay, state)
    return torch.cat([earlier, later], dim=1), state


def _one_token(
    write: Tensor, read: Tensor, value: Tensor, log_decay: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    state = log_decay.exp()[..., None] * state + write[:, 0, :, :, None] * value[:, 0, :, None]
    return (read[:, 0, :, :, None] * state).sum(-2)[:, None], state


def _in_chunks(
    write: Tensor, read: Tensor, value: Tensor, log_decay: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """All chunks at once: only the states between them depend on each other."""
    size = min(CHUNK, value.shape[1])
    # Each becomes (batch, chunks, heads, size, ...).
    write, read, value = (x.unflatten(1, (-1, size)).transpose(2, 3) for x in (write, read, value))
    ages = torch.arange(1, size + 1, device=value.device)[:, None] * log_decay[:, None]
    # Token j reaches token i times λ^(i-j), which splits into a factor for each.
    read, write = read * ages.exp(), write * (-ages).exp()
    over_a_chunk = size * log_decay[..., None]
    added = over_a_chunk.exp() * (write.mT @ value)
    states = _running_sums(torch.cat([state[:, None], added], dim=1), over_a_chunk)
    recalled = (read @ write.mT).tril() @ value + read @ states[:, :-1]
    return recalled.transpose(2, 3).flatten(1, 2), states[:, -1]


def _running_sums(terms: Tensor, log_decay: Tensor) -> Tensor:
    """out[n] = decay · out[n-1] + terms[n] along dimension 1, in log2(n) rounds."""
    reach = 1
    while reach < terms.shape[1]:
        earlier = F.pad(terms[:, :-reach], (0, 0, 0, 0, 0, 0, reach, 0))
        terms = terms + (reach * log_decay).exp() * earlier
        reach *= 2
    return terms
