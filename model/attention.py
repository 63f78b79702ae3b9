"""Causal attention with rotary positions, for a whole sequence or one new token at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from .ops import rope_table


@dataclass(frozen=True)
class AttentionConfig:
    width: int = 1280
    layers: int = 10
    head_dim: int = 128

    def __post_init__(self) -> None:
        for name in ("width", "layers", "head_dim"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 1, not {getattr(self, name)}")
        if self.width % self.head_dim:
            raise ValueError(f"width {self.width} is not a multiple of head_dim {self.head_dim}")
        if self.head_dim % 2:
            raise ValueError(f"head_dim {self.head_dim} must be even, as RoPE turns pairs")

    @property
    def heads(self) -> int:
        return self.width // self.head_dim


class KeyValues:
    """What one layer keeps of earlier tokens while it generates."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.length = capacity, 0

    def extend(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Add (batch, heads, length, head_dim) keys and values, and return all so far."""
        batch, heads, added, head_dim = k.shape
        if not self.length:
            self._stored = k.new_empty(2, batch, heads, self.capacity, head_dim)
        elif added > 1:
            raise ValueError("after the prompt, tokens come one at a time")
        start, self.length = self.length, self.length + added
        self._stored[:, :, :, start : self.length] = torch.stack([k, v])
        return self._stored[0, :, :, : self.length], self._stored[1, :, :, : self.length]


def positions(
    idx: Tensor, head_dim: int, dtype: torch.dtype, past: Sequence[KeyValues] | None
) -> Tensor:
    """The rotary table of these tokens, which follow those that `past` holds."""
    if not past:
        return rope_table(idx.shape[1], head_dim, idx.device, dtype)
    table = rope_table(past[0].capacity, head_dim, idx.device, dtype)
    return table[:, past[0].length : past[0].length + idx.shape[1]]


def split_heads(stream: Tensor, qkv: Tensor, table: Tensor) -> tuple[Tensor, ...]:
    """Queries, keys and values from one product, each (batch, length, heads, head_dim)."""
    return F.linear(stream, qkv).unflatten(-1, (3, -1, 2 * table.shape[-1])).unbind(-3)


def attention(
    q: Tensor, k: Tensor, v: Tensor, dtype: torch.dtype, past: KeyValues | None
) -> Tensor:
    """(batch, length, heads, head_dim), in and out."""
    q, k, v = (part.to(dtype).transpose(1, 2) for part in (q, k, v))
    if past:
        k, v = past.extend(k, v)
    is_whole = q.shape == k.shape  # a single new token sees every key
    return F.scaled_dot_product_attention(q, k, v, is_causal=is_whole).transpose(1, 2)
