"""The slot-stack's equations, typed straight in: the reference for tests and for timing.

It shares no code with the fast path, so that a mistake in one shows against the other.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .delta import DeltaLM


def _rms(z: Tensor) -> Tensor:
    return F.rms_norm(z, z.shape[-1:], eps=1e-6)


def _rope(z: Tensor) -> Tensor:
    length, half = z.shape[-2], z.shape[-1] // 2
    index = torch.arange(max(length, half), device=z.device, dtype=torch.float64)
    angles = torch.outer(index[:length], 10_000 ** (-index[:half] / half))
    cos, sin = angles.cos().to(z.dtype), angles.sin().to(z.dtype)
    a, b = z[..., :half], z[..., half:]
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)


def plain_logits(model: DeltaLM, idx: Tensor) -> Tensor:
    config, p = model.config, dict(model.named_parameters())
    x = math.sqrt(config.width) * F.embedding(idx, p["embedding"])
    slots, h = [x], x
    for layer in (f"layers.{i}." for i in range(config.layers)):
        q, k, v = (
            F.linear(h, p[layer + name]).unflatten(-1, (config.heads, -1)).transpose(1, 2)
            for name in "qkv"
        )
        v = _rms(v) if config.head_norm == "value" else v
        heads = F.scaled_dot_product_attention(_rope(_rms(q)), _rope(_rms(k)), v, is_causal=True)
        heads = _rms(heads) if config.head_norm == "output" else heads
        slot = heads.transpose(1, 2).flatten(-2)
        gate = F.linear(torch.cat(slots, dim=-1) * p[layer + "gate_gain"], p[layer + "gate"])
        up = F.linear(slot * p[layer + "up_gain"], p[layer + "up"])
        ffn = F.linear(gate * up, p[layer + "down"])
        slots.append(slot)
        h = x + ffn
    return F.linear(_rms(ffn) * p["final_gain"], p["embedding"], p["head_bias"])
