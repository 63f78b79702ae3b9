"""Causal attention with rotary positions, for a whole sequence or one new token at a time."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from .ops import rope_table


@dataclass
class Past:
    """What one layer keeps of earlier tokens while it generates."""

    capacity: int  # the most tokens that a layer with keys and values has room for
    length: int = 0
    stored: Tensor | None = None


def _extended(past: Past, k: Tensor, v: Tensor) -> Tensor:
    """Add (batch, heads, length, head_dim) keys and values, and return all so far, stacked."""
    batch, heads, added, head_dim = k.shape
    if past.stored is None:
        past.stored = k.new_empty(2, batch, heads, past.capacity, head_dim)
    elif added > 1:
        raise ValueError("after the prompt, tokens come one at a time")
    start, past.length = past.length, past.length + added
    past.stored[:, :, :, start : past.length] = torch.stack([k, v])
    return past.stored[:, :, :, : past.length]


def positions(stream: Tensor, head_dim: int, past: Past | None) -> Tensor:
    """The rotary table of a (batch, length, width) stream, which follows what `past` holds."""
    length = stream.shape[1]
    if not past:
        return rope_table(length, head_dim, stream.device, stream.dtype)
    table = rope_table(past.capacity, head_dim, stream.device, stream.dtype)
    return table[:, past.length : past.length + length]


def split_heads(stream: Tensor, qkv: Tensor, table: Tensor) -> tuple[Tensor, ...]:
    """Queries, keys and values from one product, each (batch, length, heads, head_dim)."""
    return F.linear(stream, qkv).unflatten(-1, (3, -1, 2 * table.shape[-1])).unbind(-3)


def attention(q: Tensor, k: Tensor, v: Tensor, dtype: torch.dtype, past: Past | None) -> Tensor:
    """(batch, length, heads, head_dim), in and out."""
    q, k, v = (part.to(dtype).transpose(1, 2) for part in (q, k, v))
    if past:
        k, v = _extended(past, k, v)
    is_whole = q.shape == k.shape  # a single new token sees every key
    return F.scaled_dot_product_attention(q, k, v, is_causal=is_whole).transpose(1, 2)
