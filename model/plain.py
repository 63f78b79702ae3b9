"""Each architecture's equations, typed straight in: the reference for tests and for timing.

They share no code with the fast paths, so that a mistake in one shows against the other.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .architectures.delta import DeltaLM
from .architectures.transformer import TransformerLM
from .architectures.zeropoint import ZeroPointConfig, ZeroPointLM
from .base import LanguageModel
from .config import ModelConfig


def _rms(z: Tensor) -> Tensor:
    return F.rms_norm(z, z.shape[-1:], eps=1e-6)


def _rope(z: Tensor) -> Tensor:
    length, half = z.shape[-2], z.shape[-1] // 2
    index = torch.arange(max(length, half), device=z.device, dtype=torch.float64)
    angles = torch.outer(index[:length], 10_000 ** (-index[:half] / half))
    cos, sin = angles.cos().to(z.dtype), angles.sin().to(z.dtype)
    a, b = z[..., :half], z[..., half:]
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)


def _heads(z: Tensor, count: int) -> Tensor:
    return z.unflatten(-1, (count, -1)).transpose(1, 2)


def _slotstack(model: DeltaLM, idx: Tensor) -> Tensor:
    config, p = model.config, dict(model.named_parameters())
    x = math.sqrt(config.width) * F.embedding(idx, p["embedding"])
    slots, h = [x], x
    for layer in (f"layers.{i}." for i in range(config.layers)):
        q, k, v = (_heads(F.linear(h, p[layer + name]), config.heads) for name in "qkv")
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


def _transformer(model: TransformerLM, idx: Tensor) -> Tensor:
    x = F.embedding(idx, model.embedding)
    layer: Any
    for layer in model.layers:
        h = _rms(x) * layer.attention_gain
        q, k, v = (_heads(F.linear(h, w), model.config.heads) for w in (layer.q, layer.k, layer.v))
        heads = F.scaled_dot_product_attention(_rope(q), _rope(k), v, is_causal=True)
        x = x + F.linear(heads.transpose(1, 2).flatten(-2), layer.o)
        h = _rms(x) * layer.ffn_gain
        x = x + F.linear(F.silu(F.linear(h, layer.gate)) * F.linear(h, layer.up), layer.down)
    return F.linear(_rms(x) * model.final_gain, model.embedding)


def _memory(layer: Any, h: Tensor, config: ZeroPointConfig) -> Tensor:
    """The paper's loop over chunks of 32."""
    w, a, v = (_heads(f(h), config.heads) for f in (layer.write, layer.read, layer.value))
    w, a = w.softmax(-1) if config.write_competition else w.sigmoid(), a.softmax(-1)
    if config.write_gate:
        w = w * _heads(layer.gate(h), config.heads).sigmoid()
    if config.learned_decay:
        decay = 0.5 + 0.5 * layer.decay.view(config.heads, 1, -1).sigmoid()
    else:
        tiers = torch.linspace(0, 1, config.slots) if config.tiered else torch.tensor([0.5])
        decay = (0.5 ** (1 / (1.5 * (64 / 1.5) ** tiers))).to(layer.value.weight)[None]
    state = layer.start if config.learned_start else v.new_zeros(config.slots, config.head_dim)
    reads = []
    for w_c, a_c, v_c in zip(w.split(32, 2), a.split(32, 2), v.split(32, 2), strict=True):
        size = v_c.shape[2]
        i = torch.arange(size, device=h.device)[:, None]
        scores = ((a_c * decay**i) @ (w_c * decay**-i).mT).tril()
        reads.append(scores @ v_c + (a_c * decay ** (i + 1)) @ state)
        state = decay.mT**size * state + (w_c * decay ** (size - 1 - i)).mT @ v_c
    r = torch.cat(reads, dim=2)
    return layer.read_norm(r) if config.read_norm else r


def _zeropoint(model: ZeroPointLM, idx: Tensor) -> Tensor:
    config, x = model.config, F.embedding(idx, model.embedding)
    at = torch.arange(idx.shape[1], device=idx.device)[:, None]
    if config.positions:
        column = torch.arange(config.width, device=idx.device, dtype=x.dtype)
        angles = at / 10_000 ** (column // 2 * 2 / config.width)
        x = x + torch.where(column % 2 == 0, angles.sin(), angles.cos())
    layer: Any
    for layer in model.layers:
        h = layer.norm(x)
        if hasattr(layer, "write"):
            heads = _memory(layer, h, config)
        else:
            q, k, v = (_heads(f(h), config.heads) for f in (layer.query, layer.key, layer.value))
            band = (at >= at.T) & (at - at.T < 32) if config.mixer == "hybrid" else None
            heads = F.scaled_dot_product_attention(q, k, v, band, is_causal=band is None)
        x = x + layer.out(heads.transpose(1, 2).flatten(-2))
        x = x + layer.down(F.gelu(layer.up(layer.ffn_norm(x))))
    return model.head(model.final_norm(x))


PLAIN: dict[str, Callable[[Any, Tensor], Tensor]] = {
    "slotstack": _slotstack,
    "transformer": _transformer,
    "zeropoint": _zeropoint,
}


def is_worth_compiling(config: ModelConfig, context: int) -> bool:
    """Say whether the compiler ends in minutes. It unrolls ZeroPoint's loop in every layer."""
    return not isinstance(config, ZeroPointConfig) or config.layers * context <= 512


def plain_logits(model: LanguageModel, idx: Tensor) -> Tensor:
    return PLAIN[model.config.kind](model, idx)
