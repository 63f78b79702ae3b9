"""ZeroPoint's fast path folds each LayerNorm's gain and bias into the matrices that follow it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..architectures.zeropoint import WINDOW, ZeroPointConfig, log_decay
from ..layers.attention import causal_attention, window_attention
from ..layers.memory import remember
from ..layers.norms import layer_norm, upcast
from ..layers.positions import sinusoids
from .base import Carry, FastPath
from .folding import Part, Weights


def _folded(p: Weights, name: str, norm: str | None, *linears: str) -> Weights:
    """Return one matrix and bias for these outputs side by side, with a norm's own inside.

    A module that a switch has left out is passed over.
    """
    matrix, bias = (
        torch.cat([p[f"{each}.{kind}"] for each in linears if f"{each}.{kind}" in p])
        for kind in ("weight", "bias")
    )
    if f"{norm}.weight" in p:
        gain, shift = p[f"{norm}.weight"], p[f"{norm}.bias"]
        by_norm = matrix.unflatten(1, (-1, len(gain)))  # all heads share the read-out's
        matrix, bias = (by_norm * gain).flatten(1), bias + (by_norm * shift).sum((1, 2))
    return {name: matrix, f"{name}_bias": bias}


def _fold_head(p: Weights) -> Weights:
    return _folded(p, "head", "final_norm", "head")


def _fold_embedding(p: Weights) -> Weights:
    return p


def _carry(stream: Tensor, dtype: torch.dtype) -> Carry:
    """Return the stream and its LayerNorm, which is cheapest where the stream is written."""
    return stream, layer_norm(stream).to(dtype)


def _recall(
    normed: Tensor,
    matrix: Tensor,
    bias: Tensor,
    decay: Tensor,
    start: Tensor,
    config: ZeroPointConfig,
) -> Tensor:
    slots = config.heads * config.slots
    parts = F.linear(normed, matrix, bias).split(
        [slots, slots, *[config.heads] * config.write_gate, config.width], dim=-1
    )
    *addresses, value = (part.unflatten(-1, (config.heads, -1)) for part in parts)
    read, write, *gate = map(upcast, addresses)
    write = write.softmax(-1) if config.write_competition else write.sigmoid()
    write = write * gate[0].sigmoid() if gate else write
    heads, _ = remember(write, read.softmax(-1), value, decay, start.expand(len(value), -1, -1, -1))
    return (layer_norm(heads) if config.read_norm else heads).flatten(-2).to(matrix.dtype)


def _attend(normed: Tensor, qkv: Tensor, bias: Tensor, config: ZeroPointConfig) -> Tensor:
    q, k, v = F.linear(normed, qkv, bias).unflatten(-1, (3, config.heads, -1)).unbind(-3)
    if config.mixer == "hybrid":
        return window_attention(q, k, v, WINDOW).flatten(-2)
    return causal_attention(q, k, v).flatten(-2)


def _mix(stream: Tensor, heads: Tensor, *weights: Tensor) -> Carry:
    out, out_bias, up, up_bias, down, down_bias = weights
    stream, normed = _carry(stream + F.linear(heads, out, out_bias), heads.dtype)
    hidden = F.gelu(F.linear(normed, up, up_bias))
    return _carry(stream + F.linear(hidden, down, down_bias), heads.dtype)


def _with_biases(weights: Weights, k: int, *names: str) -> list[Tensor]:
    return [weights[f"{k}.{name}{part}"] for name in names for part in ("", "_bias")]


class FastZeroPoint(FastPath):
    UNCAST = FastPath.UNCAST | {"log_decay", "start"}

    def ends(self, parameters: Weights) -> list[Part]:
        embedding = {"embedding": parameters.pop("embedding")}
        return [Part(embedding, _fold_embedding), Part(parameters, _fold_head)]

    def fold_layer(self, p: Weights) -> Weights:
        weights = (
            _folded(p, "qkv", "norm", "query", "key", "read", "write", "gate", "value")
            | _folded(p, "out", "read_norm", "out")
            | _folded(p, "up", "ffn_norm", "up")
            | _folded(p, "down", None, "down")
        )
        if "query.weight" in p:
            return weights
        config, like = self.config, p["value.bias"]
        shape = config.heads, config.slots, config.head_dim
        return weights | {
            "log_decay": log_decay(config, p.get("decay"), like),
            "start": p["start"] if "start" in p else like.new_zeros(shape),
        }

    def embed(self, weights: Weights, idx: Tensor) -> Carry:
        x = F.embedding(idx, weights["embedding"])
        return self.jit(_carry)(x + sinusoids(x, 0) if self.config.positions else x, self.dtype)

    def attend(self, weights: Weights, k: int, carry: Carry) -> Tensor:
        inputs = carry[1], *_with_biases(weights, k, "qkv")
        if not self.config.remembers(k):
            return self.jit(_attend)(*inputs, self.config)
        memory = weights[f"{k}.log_decay"], weights[f"{k}.start"]
        return self.jit(_recall)(*inputs, *memory, self.config)

    def mix(self, weights: Weights, k: int, carry: Carry, slot: Tensor) -> Carry:
        return self.jit(_mix)(carry[0], slot, *_with_biases(weights, k, "out", "up", "down"))

    def read_out(self, carry: Carry) -> Tensor:
        return carry[1]
