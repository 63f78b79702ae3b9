"""Norms are computed in at least float32, and returned in their input's type."""

import torch
import torch.nn.functional as F
from torch import Tensor

RMS_EPS = 1e-6


def upcast(values: Tensor) -> Tensor:
    """Convert to at least float32, for sums and angles that bf16 would spoil."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def rms_norm(values: Tensor) -> Tensor:
    """Divide the last dimension by the root of its mean square."""
    wide = upcast(values)
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + RMS_EPS)).to(values.dtype)


def layer_norm(values: Tensor) -> Tensor:
    """Apply LayerNorm without its gain and bias."""
    return F.layer_norm(upcast(values), values.shape[-1:]).to(values.dtype)
