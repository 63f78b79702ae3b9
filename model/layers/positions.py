"""Positions are encoded by rotating queries and keys, or by adding sinusoids."""

import torch
from torch import Tensor

from .base import LayerCache

ROPE_BASE = 10_000


def _angles(start: int, length: int, size: int, device: torch.device) -> Tensor:
    """Return (length, size / 2) angles, in float64 so that far positions stay apart."""
    rates = ROPE_BASE ** -(torch.arange(0, size, 2, dtype=torch.float64, device=device) / size)
    return torch.arange(start, start + length, device=device)[:, None] * rates


def sinusoids(like: Tensor, start: int) -> Tensor:
    """Return sines and cosines in turn, for a (batch, length, width) stream from `start` on."""
    angles = _angles(start, like.shape[1], like.shape[2], like.device)
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1).to(like.dtype)


def rope_table(
    start: int, length: int, head_dim: int, device: torch.device, dtype: torch.dtype
) -> Tensor:
    """Return cosines and sines, (2, length, 1, head_dim / 2), in at least float32."""
    angles = _angles(start, length, head_dim, device)[:, None]
    return torch.stack([angles.cos(), angles.sin()]).to(torch.promote_types(dtype, torch.float32))


def rotate(heads: Tensor, table: Tensor) -> Tensor:
    """Rotate (batch, length, heads, head_dim), pairing a head's first half with its second."""
    cos, sin = table
    first, second = heads.chunk(2, dim=-1)
    rotated = torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1)
    return rotated.to(heads.dtype)


def rope(q: Tensor, k: Tensor, cache: LayerCache | None) -> tuple[Tensor, Tensor]:
    """Rotate queries and keys to their positions, which follow those in the cache."""
    table = rope_table(cache.length if cache else 0, q.shape[1], q.shape[3], q.device, q.dtype)
    return rotate(q, table), rotate(k, table)
