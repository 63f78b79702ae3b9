"""Causal attention, for a whole sequence or one new token at a time."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from .ops import rope_table, upcast


@dataclass
class LayerCache:
    """What one layer keeps of earlier tokens while it generates."""

    capacity: int  # the most tokens that a layer with keys and values has room for
    length: int = 0
    stored: Tensor | None = None


def _extended(past: LayerCache, k: Tensor, v: Tensor) -> Tensor:
    """Add (batch, heads, length, head_dim) keys and values, and return all so far, stacked."""
    batch, heads, added, head_dim = k.shape
    if past.stored is None:
        past.stored = k.new_empty(2, batch, heads, past.capacity, head_dim)
    elif added > 1:
        raise ValueError("after the prompt, tokens come one at a time")
    start, past.length = past.length, past.length + added
    past.stored[:, :, :, start : past.length] = torch.stack([k, v])
    return past.stored[:, :, :, : past.length]


def positions(stream: Tensor, head_dim: int, past: LayerCache | None) -> Tensor:
    """The rotary table of a (batch, length, width) stream, which follows what `past` holds."""
    length = stream.shape[1]
    if not past:
        return rope_table(length, head_dim, stream.device, stream.dtype)
    table = rope_table(past.capacity, head_dim, stream.device, stream.dtype)
    return table[:, past.length : past.length + length]


def split_heads(stream: Tensor, qkv: Tensor, table: Tensor) -> tuple[Tensor, ...]:
    """Queries, keys and values from one product, each (batch, length, heads, head_dim)."""
    return F.linear(stream, qkv).unflatten(-1, (3, -1, 2 * table.shape[-1])).unbind(-3)


def _scaled_dot_product(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, is_causal: bool = False
) -> Tensor:
    # With small heads, the CPU's bf16 kernel takes up to five times as long as its float32 one.
    is_slow = q.device.type == "cpu" and q.shape[-1] < 64
    a, b, c = map(upcast, (q, k, v)) if is_slow else (q, k, v)
    return F.scaled_dot_product_attention(a, b, c, mask, is_causal=is_causal).to(q.dtype)


def attention(
    q: Tensor, k: Tensor, v: Tensor, dtype: torch.dtype, past: LayerCache | None
) -> Tensor:
    """(batch, length, heads, head_dim), in and out."""
    q, k, v = (part.to(dtype).transpose(1, 2) for part in (q, k, v))
    if past:
        k, v = _extended(past, k, v)
    is_whole = q.shape == k.shape  # a single new token sees every key
    return _scaled_dot_product(q, k, v, is_causal=is_whole).transpose(1, 2)


def window_attention(
    q: Tensor, k: Tensor, v: Tensor, window: int, past: LayerCache | None
) -> Tensor:
    """Each token sees the last `window`, its own among them. Shapes are as in `attention`."""
    length = q.shape[1]
    q, k, v = (part.transpose(1, 2) for part in (q, k, v))
    if past:
        earlier, pair = past.stored, torch.stack([k, v])
        if earlier is not None and length > 1:
            raise ValueError("after the prompt, tokens come one at a time")
        pair = pair if earlier is None else torch.cat([earlier, pair], dim=-2)
        past.stored, past.length = pair[..., -window:, :].clone(), past.length + length
        if length == 1:
            return _scaled_dot_product(q, past.stored[0], past.stored[1]).transpose(1, 2)

    # A block of `window` queries needs only its own keys and the block's before.
    def blocks(part: Tensor, size: int) -> Tensor:
        padded = F.pad(part.flatten(0, 1), (0, 0, size - window, -length % window))
        own = padded.unflatten(1, (-1, window))  # (batch * heads, blocks, window, head_dim)
        return own if size == window else torch.cat([own[:, :-1], own[:, 1:]], dim=2)

    queries = blocks(q, window)
    starts = window * torch.arange(queries.shape[1], device=q.device)[:, None, None]
    key_at = starts + torch.arange(-window, window, device=q.device)
    age = starts + torch.arange(window, device=q.device)[:, None] - key_at
    is_seen = (key_at >= 0) & (age >= 0) & (age < window)
    heads = _scaled_dot_product(
        queries, blocks(k, 2 * window), blocks(v, 2 * window), is_seen[None]
    )
    return heads.flatten(1, 2)[:, :length].unflatten(0, q.shape[:2]).transpose(1, 2)
