"""Causal attention takes and returns tensors of the shape (batch, length, heads, head_dim)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..hooks import HookPoint
from .base import Layer, LayerCache
from .norms import upcast


class AttentionLayer(Layer):
    """This base class gives a layer attention with hook points and a key-value cache."""

    def __init__(self) -> None:
        super().__init__()
        self.hook_q, self.hook_k, self.hook_v = HookPoint(), HookPoint(), HookPoint()
        self.hook_pattern = HookPoint()  # (batch, heads, query, key)

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, cache: LayerCache | None, window: int | None = None
    ) -> Tensor:
        """Let each token see all up to its own, or only the last `window` of those."""
        q, k, v = self.hook_q(q), self.hook_k(k), self.hook_v(v)
        if cache:
            k, v = _extend(cache, torch.stack([k, v]), window)
        # The fused kernels never form the pattern. They also have no second derivative, which
        # those who work in float64 may want more than speed.
        if self.hook_pattern.is_hooked or q.dtype == torch.float64:
            scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / math.sqrt(q.shape[-1])
            scores = upcast(scores).masked_fill(~_visible(q, k, window), -torch.inf)
            pattern = self.hook_pattern(scores.softmax(-1))
            return torch.einsum("bhqk,bkhd->bqhd", pattern.to(v.dtype), v)
        if q.shape[1] == k.shape[1]:
            return window_attention(q, k, v, window) if window else causal_attention(q, k, v)
        mask = None if q.shape[1] == 1 else _visible(q, k, window)  # one new token sees every key
        q, k, v = (part.transpose(1, 2) for part in (q, k, v))
        return _fused(q, k, v, mask).transpose(1, 2)


def _visible(q: Tensor, k: Tensor, window: int | None) -> Tensor:
    """Say which keys each query sees, (query, key), if the last of both are one token's."""
    key_at = torch.arange(k.shape[1], device=k.device)
    age = key_at[-q.shape[1] :, None] - key_at
    return (age >= 0) & (age < window) if window else age >= 0


def _extend(cache: LayerCache, added: Tensor, window: int | None) -> Tensor:
    """Store stacked keys and values, and return them after the earlier ones that are in sight."""
    start, cache.length = cache.length, cache.length + added.shape[2]
    if window:
        in_sight = added if cache.stored is None else torch.cat([cache.stored, added], dim=2)
        cache.stored = in_sight[:, :, max(0, in_sight.shape[2] - window + 1) :].clone()
        return in_sight
    if cache.stored is None:
        _, batch, _, heads, head_dim = added.shape
        cache.stored = added.new_empty(2, batch, heads, cache.capacity, head_dim).transpose(2, 3)
    cache.stored[:, :, start : cache.length] = added
    return cache.stored[:, :, : cache.length]


def _fused(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, is_causal: bool = False
) -> Tensor:
    # With small heads, the CPU's bf16 kernel takes up to five times as long as its float32 one.
    is_slow = q.device.type == "cpu" and q.shape[-1] < 64
    a, b, c = map(upcast, (q, k, v)) if is_slow else (q, k, v)
    return F.scaled_dot_product_attention(a, b, c, mask, is_causal=is_causal).to(q.dtype)


def causal_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (part.transpose(1, 2) for part in (q, k, v))
    return _fused(q, k, v, is_causal=True).transpose(1, 2)


def window_attention(q: Tensor, k: Tensor, v: Tensor, window: int) -> Tensor:
    """Let each token see the last `window`, its own among them, in time linear in the length."""
    length = q.shape[1]
    q, k, v = (part.transpose(1, 2) for part in (q, k, v))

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
    heads = _fused(queries, blocks(k, 2 * window), blocks(v, 2 * window), is_seen[None])
    return heads.flatten(1, 2)[:, :length].unflatten(0, q.shape[:2]).transpose(1, 2)
