"""Building blocks that architectures share."""

import math
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

RMS_EPS = 1e-6
ROPE_BASE = 10_000


def upcast(values: Tensor) -> Tensor:
    """At least float32, for sums and angles that bf16 would spoil."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def rms(values: Tensor) -> Tensor:
    """The last dimension over the root of its mean square, in at least float32."""
    values = upcast(values)
    return values * torch.rsqrt(values.square().mean(-1, keepdim=True) + RMS_EPS)


def rms_as(values: Tensor, dtype: torch.dtype) -> Tensor:
    return rms(values).to(dtype)


def layer_norm(values: Tensor) -> Tensor:
    """LayerNorm without its gain and bias, in at least float32."""
    return F.layer_norm(upcast(values), values.shape[-1:])


def new_matrix(outputs: int, inputs: int, scale: float = 1) -> nn.Parameter:
    return nn.Parameter(torch.empty(outputs, inputs).normal_(std=0.5 * scale / math.sqrt(inputs)))


def _angles(start: int, length: int, size: int, device: torch.device) -> Tensor:
    """(length, size / 2), in float64 so that far positions stay apart."""
    rates = ROPE_BASE ** -(torch.arange(0, size, 2, dtype=torch.float64, device=device) / size)
    return torch.arange(start, start + length, device=device)[:, None] * rates


def sinusoids(like: Tensor, start: int) -> Tensor:
    """Sines and cosines in turn, for a (batch, length, width) stream that begins at `start`."""
    angles = _angles(start, like.shape[1], like.shape[2], like.device)
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1).to(like.dtype)


@lru_cache(maxsize=8)
@torch.inference_mode(False)  # a cached table must also serve a later backward pass
def rope_table(length: int, head_dim: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Cosines and sines, (2, length, 1, head_dim / 2), in at least float32."""
    angles = _angles(0, length, head_dim, device)[:, None]
    table = torch.stack([angles.cos(), angles.sin()])
    return table.to(torch.promote_types(dtype, torch.float32))


def rope(heads: Tensor, table: Tensor) -> Tensor:
    """Rotate (batch, length, heads, head_dim), pairing a head's first half with its second."""
    cos, sin = table
    first, second = heads.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1)
