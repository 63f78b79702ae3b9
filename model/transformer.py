"""The baseline: Llama's block, sized to have as many parameters as a given slot-stack."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .attention import Past, attention, positions, split_heads
from .base import Carry, LanguageModel, SlotHook, Weights
from .delta import DeltaConfig
from .jit import Jit
from .ops import new_matrix, rms_as, rope
from .shape import Shape

_NEAR_ENOUGH = 0.005


@dataclass(frozen=True)
class TransformerConfig(Shape):
    """`width` and `layers` are those of the slot-stack to match, unless `ffn_width` is set."""

    kind: Literal["transformer"] = "transformer"
    match: Literal["width", "depth"] = "width"  # which of the FFN and the stack takes up the slack
    ffn_width: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("ffn_width")

    def shape(self, vocab_size: int) -> tuple[int, int]:
        """The number of layers, and the FFN's width."""
        if self.ffn_width:
            return self.layers, self.ffn_width
        d, rival = self.width, DeltaConfig(self.width, self.layers, self.head_dim)
        target = rival.parameter_count(vocab_size)
        in_layers = target - vocab_size * d - d
        depth = self.layers if self.match == "width" else max(1, round(in_layers / (12 * d * d)))
        exact = (in_layers / depth - 4 * d * d - 2 * d) / (3 * d)
        # A multiple of 32 suits matrix units, but is too coarse for a small model.
        for multiple in (32, 16, 8, 4, 2, 1):
            ffn_width = max(1, round(exact / multiple)) * multiple
            if abs(ffn_width - exact) * 3 * d * depth <= _NEAR_ENOUGH * target:
                break
        return depth, ffn_width


class TransformerLayer(nn.Module):
    """Matrices are (out, in)."""

    def __init__(self, width: int, ffn_width: int, depth: int) -> None:
        super().__init__()
        into_stream = 1 / math.sqrt(2 * depth)  # here, unlike in the slot-stack, outputs add up
        self.q = new_matrix(width, width)
        self.k = new_matrix(width, width)
        self.v = new_matrix(width, width)
        self.o = new_matrix(width, width, into_stream)
        self.gate = new_matrix(ffn_width, width)
        self.up = new_matrix(ffn_width, width)
        self.down = new_matrix(width, ffn_width, into_stream)
        self.attention_gain = nn.Parameter(torch.ones(width))
        self.ffn_gain = nn.Parameter(torch.ones(width))

    def fold(self) -> Weights:
        return {
            "qkv": torch.cat([self.q, self.k, self.v]) * self.attention_gain,
            "o": self.o,
            "gate_up": torch.cat([self.gate, self.up]) * self.ffn_gain,
            "down": self.down,
        }


def _attend(stream: Tensor, qkv: Tensor, table: Tensor, past: Past | None) -> Tensor:
    """The heads' outputs side by side, (batch, length, width)."""
    q, k, v = split_heads(rms_as(stream, qkv.dtype), qkv, table)
    return attention(rope(q, table), rope(k, table), v, qkv.dtype, past).flatten(-2)


def _mix(stream: Tensor, heads: Tensor, o: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    stream = stream + F.linear(heads, o)
    gate, up = F.linear(rms_as(stream, o.dtype), gate_up).chunk(2, dim=-1)
    return stream + F.linear(F.silu(gate) * up, down)


class TransformerLM(LanguageModel):
    """Its "slot" k is the outputs of layer k's heads before W_o, which nothing reads again."""

    config: TransformerConfig

    def __init__(self, config: TransformerConfig | None = None, vocab_size: int = 50_304) -> None:
        config = config or TransformerConfig()
        super().__init__(config, vocab_size)
        depth, self.ffn_width = config.shape(vocab_size)
        self.embedding = new_matrix(vocab_size, config.width)
        self.final_gain = nn.Parameter(torch.ones(config.width))
        self.layers = nn.ModuleList(
            TransformerLayer(config.width, self.ffn_width, depth) for _ in range(depth)
        )

    def fold_head(self) -> tuple[Tensor, Tensor]:
        return self.embedding * self.final_gain, self.embedding.new_zeros(self.vocab_size)

    def embed(self, weights: Weights, idx: Tensor, hook: SlotHook, position: int) -> Carry:
        # The stream stays in float32, as under autocast: it sums two terms a layer.
        return (hook(0, F.embedding(idx, weights["embedding"])),)

    def write(self, weights: Weights, k: int, carry: Carry, jit: Jit, past: Past | None) -> Tensor:
        table = positions(carry[0], self.config.head_dim, past)
        return jit(_attend)(carry[0], weights[f"{k}.qkv"], table, past)

    def mix(self, weights: Weights, k: int, carry: Carry, slot: Tensor, jit: Jit) -> Carry:
        matrices = (weights[f"{k}.{name}"] for name in ("o", "gate_up", "down"))
        return (jit(_mix)(carry[0], slot, *matrices),)
