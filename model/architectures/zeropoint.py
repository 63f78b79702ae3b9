"""ZeroPoint: memory slots that forget at different rates, in the place of attention.

With attention in those same blocks it is the paper's control, and with both it is the hybrid.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..base import Carry, LanguageModel, SlotHook
from ..config import ModelConfig
from ..fast.folding import Part, Weights
from ..fast.jit import Jit, eager
from ..layers.attention import LayerCache, attention, window_attention
from ..layers.memory import chunk_length, remember
from ..layers.ops import layer_norm, sinusoids, upcast

WINDOW = 32  # the tokens that the hybrid's attention sees, its own among them
_HALF_LIVES = 1.5, 64  # in tokens, at the start


@dataclass(frozen=True)
class ZeroPointConfig(ModelConfig):
    width: int = 64
    layers: int = 2
    head_dim: int = 16
    kind: Literal["zeropoint"] = "zeropoint"
    slots: int = 16  # of each head
    mixer: Literal["memory", "hybrid", "attention"] = "memory"
    positions: bool = False  # sinusoids, added to the embedding
    write_competition: bool = True  # off: a sigmoid for each slot, and no softmax over them
    write_gate: bool = True
    read_norm: bool = True
    learned_start: bool = True  # off: the slots start empty
    learned_decay: bool = True
    tiered: bool = True  # off: all slots start with the middle half-life

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("slots")
        if self.mixer == "hybrid" and self.layers < 2:
            raise ValueError("mixer hybrid needs at least 2 layers, as every second one attends")

    def remembers(self, k: int) -> bool:
        """Whether layer k has memory slots, and not attention."""
        return self.mixer == "memory" or (self.mixer == "hybrid" and k % 2 == 1)


def _starting_decay(config: ZeroPointConfig, device: torch.device | None = None) -> Tensor:
    """θ, (heads * slots), where λ = 1/2 + sigmoid(θ)/2."""
    shortest, longest = _HALF_LIVES
    rank = torch.linspace(0, 1, config.slots, device=device)
    half_lives = shortest * (longest / shortest) ** (rank if config.tiered else 0 * rank + 0.5)
    return (2 * 0.5 ** (1 / half_lives) - 1).logit().repeat(config.heads)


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


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.ffn_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.value, self.out = nn.Linear(width, width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)


class AttentionBlock(_Block):
    def __init__(self, config: ZeroPointConfig) -> None:
        super().__init__(width := config.width)
        self.query, self.key = nn.Linear(width, width), nn.Linear(width, width)


class MemoryBlock(_Block):
    """A switch that is off leaves its parameters out."""

    def __init__(self, config: ZeroPointConfig) -> None:
        super().__init__(width := config.width)
        slots = config.heads * config.slots
        self.read, self.write = nn.Linear(width, slots), nn.Linear(width, slots)
        self.gate = nn.Linear(width, config.heads) if config.write_gate else None
        self.read_norm = nn.LayerNorm(config.head_dim) if config.read_norm else None
        self.decay = nn.Parameter(_starting_decay(config)) if config.learned_decay else None
        start = 0.1 * torch.randn(config.heads, config.slots, config.head_dim)
        self.start = nn.Parameter(start) if config.learned_start else None


def _carry(stream: Tensor, dtype: torch.dtype) -> Carry:
    """Return the stream and its LayerNorm, which is cheapest where the stream is written."""
    return stream, layer_norm(stream).to(dtype)


def _addresses(
    normed: Tensor, matrix: Tensor, bias: Tensor, config: ZeroPointConfig
) -> tuple[Tensor, Tensor, Tensor]:
    """Where each token writes, where it reads, and its value: (batch, length, heads, ...)."""
    slots = config.heads * config.slots
    parts = F.linear(normed, matrix, bias).split(
        [slots, slots, *[config.heads] * config.write_gate, config.width], dim=-1
    )
    *addresses, value = (part.unflatten(-1, (config.heads, -1)) for part in parts)
    read, write, *gate = map(upcast, addresses)
    write = write.softmax(-1) if config.write_competition else write.sigmoid()
    return write * gate[0].sigmoid() if gate else write, read.softmax(-1), value


def _recall(
    normed: Tensor,
    matrix: Tensor,
    bias: Tensor,
    log_decay: Tensor,
    start: Tensor,
    config: ZeroPointConfig,
    past: LayerCache | None,
) -> Tensor:
    state = (
        past.stored if past and past.stored is not None else start.expand(len(normed), -1, -1, -1)
    )
    heads, state = remember(*_addresses(normed, matrix, bias, config), log_decay, state)
    if past:
        past.stored, past.length = state.clone(), past.length + normed.shape[1]
    return (layer_norm(heads) if config.read_norm else heads).flatten(-2).to(matrix.dtype)


def _attend(
    normed: Tensor, qkv: Tensor, bias: Tensor, config: ZeroPointConfig, past: LayerCache | None
) -> Tensor:
    q, k, v = F.linear(normed, qkv, bias).unflatten(-1, (3, config.heads, -1)).unbind(-3)
    if config.mixer == "hybrid":
        return window_attention(q, k, v, WINDOW, past).flatten(-2)
    return attention(q, k, v, qkv.dtype, past).flatten(-2)


def _mix(stream: Tensor, heads: Tensor, *weights: Tensor) -> Carry:
    out, out_bias, up, up_bias, down, down_bias = weights
    stream, normed = _carry(stream + F.linear(heads, out, out_bias), heads.dtype)
    hidden = F.gelu(F.linear(normed, up, up_bias))
    return _carry(stream + F.linear(hidden, down, down_bias), heads.dtype)


def _with_biases(weights: Weights, k: int, *names: str) -> list[Tensor]:
    return [weights[f"{k}.{name}{part}"] for name in names for part in ("", "_bias")]


class ZeroPointLM(LanguageModel):
    """With no arguments, the paper's model. As in the baseline, "slot" k is layer k's heads."""

    UNCAST = LanguageModel.UNCAST | {"log_decay", "start"}

    config: ZeroPointConfig

    def __init__(self, config: ZeroPointConfig | None = None, vocab_size: int = 96) -> None:
        config = config or ZeroPointConfig()
        super().__init__(config, vocab_size)
        self.embedding = nn.Parameter(torch.randn(vocab_size, config.width))
        self.layers = nn.ModuleList(
            (MemoryBlock if config.remembers(k) else AttentionBlock)(config)
            for k in range(1, config.layers + 1)
        )
        self.final_norm, self.head = nn.LayerNorm(config.width), nn.Linear(config.width, vocab_size)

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
        shape = config.heads, config.slots
        theta = p["decay"] if "decay" in p else _starting_decay(config, like.device).to(like)
        return weights | {
            # 1 - λ is worked out by itself, as λ near one would round it away.
            "log_decay": (-(-theta).sigmoid() / 2).log1p().view(shape),
            "start": p["start"] if "start" in p else like.new_zeros(*shape, config.head_dim),
        }

    def embed(
        self, weights: Weights, idx: Tensor, jit: Jit, hook: SlotHook, position: int
    ) -> Carry:
        x = F.embedding(idx, weights["embedding"])
        x = hook(0, x + sinusoids(x, position) if self.config.positions else x)
        return jit(_carry)(x, weights["1.qkv"].dtype)

    def write(
        self, weights: Weights, k: int, carry: Carry, jit: Jit, past: LayerCache | None
    ) -> Tensor:
        inputs = carry[1], *_with_biases(weights, k, "qkv")
        if not self.config.remembers(k):
            return jit(_attend)(*inputs, self.config, past)
        memory = weights[f"{k}.log_decay"], weights[f"{k}.start"]
        return jit(_recall)(*inputs, *memory, self.config, past)

    def mix(self, weights: Weights, k: int, carry: Carry, slot: Tensor, jit: Jit) -> Carry:
        return jit(_mix)(carry[0], slot, *_with_biases(weights, k, "out", "up", "down"))

    def read_out(self, weights: Weights, carry: Carry, jit: Jit) -> Tensor:
        return carry[1]

    @property
    def has_fixed_state(self) -> bool:
        return self.config.mixer != "attention"

    def _mixing_products(self, context: int) -> int:
        config = self.config
        # Half of a chunk's two products, as for attention, and the state's read and write.
        chunk = min(chunk_length(config.slots, config.head_dim), context)
        in_chunks = chunk * (config.heads * config.slots + config.width) // 2
        memory = in_chunks + 2 * config.slots * config.width
        seen = min(2 * WINDOW, context) if config.mixer == "hybrid" else context
        layers = range(1, config.layers + 1)
        return sum(memory if config.remembers(k) else config.width * seen for k in layers)

    def readings(self, weights: Weights, slots: Sequence[Tensor]) -> dict[str, Tensor]:
        """Each is (layers with memory, heads, slots)."""
        rows, carry = [], _carry(slots[0], weights["head"].dtype)
        for k in range(1, self.config.layers + 1):
            if self.config.remembers(k):
                matrix, bias = _with_biases(weights, k, "qkv")
                write, read, _ = _addresses(carry[1], matrix, bias, self.config)
                half_lives = -math.log(2) / weights[f"{k}.log_decay"]
                rows.append(torch.stack([half_lives, write.mean((0, 1)), read.mean((0, 1))]))
            carry = self.mix(weights, k, carry, slots[k], eager)
        names = "half_lives", "write_use", "read_use"
        return dict(zip(names, torch.stack(rows, dim=1), strict=True)) if rows else {}
