"""The Delta Slot-Stack. `plain.py` has the same equations without the work saved here."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .attention import AttentionConfig, KeyValues, attention, positions, split_heads
from .base import LanguageModel, SlotHook, Weights, unhooked
from .jit import Jit, eager
from .ops import new_matrix, rms, rms_as, rope
from .slots import SlotStack

HeadNorm = Literal["value", "output"]


@dataclass(frozen=True)
class DeltaConfig(AttentionConfig):
    kind: Literal["slotstack"] = "slotstack"
    head_norm: HeadNorm = "value"  # normalise each head's values, or its output

    def parameter_count(self, vocab_size: int) -> int:
        d, gate_blocks = self.width, self.layers * (self.layers + 1) // 2
        matrices = (5 * self.layers + gate_blocks) * d * d
        gains = (gate_blocks + self.layers + 1) * d
        return matrices + gains + vocab_size * (d + 1)


class DeltaLayer(nn.Module):
    """The parameters of a layer whose gate reads `history` slots. Matrices are (out, in)."""

    def __init__(self, width: int, history: int) -> None:
        super().__init__()
        self.q = new_matrix(width, width)
        self.k = new_matrix(width, width)
        self.v = new_matrix(width, width)
        self.gate = new_matrix(width, history * width)
        self.up = new_matrix(width, width)
        self.down = new_matrix(width, width)
        self.gate_gain = nn.Parameter(torch.ones(history * width))
        self.up_gain = nn.Parameter(torch.ones(width))

    def fold(self) -> Weights:
        return {
            "qkv": torch.cat([self.q, self.k, self.v]),
            "gate": self.gate * self.gate_gain,
            "up": self.up * self.up_gain,
            "down": self.down,
        }


def _attend(
    stream: Tensor, qkv: Tensor, table: Tensor, head_norm: HeadNorm, past: KeyValues | None
) -> Tensor:
    """The slot that a layer writes, (batch, length, width)."""
    q, k, v = split_heads(stream, qkv, table)
    v = rms(v) if head_norm == "value" else v
    heads = attention(rope(rms(q), table), rope(rms(k), table), v, qkv.dtype, past)
    return (rms_as(heads, qkv.dtype) if head_norm == "output" else heads).flatten(-2)


def _feed_forward(gated: Tensor, slot: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return F.linear(gated * F.linear(slot, up), down)


class DeltaLM(LanguageModel):
    """With no arguments, the 236M model."""

    config: DeltaConfig

    def __init__(self, config: DeltaConfig | None = None, vocab_size: int = 50_304) -> None:
        config = config or DeltaConfig()
        super().__init__(config, vocab_size)
        self.embedding = nn.Parameter(torch.randn(vocab_size, config.width))
        self.head_bias = nn.Parameter(torch.zeros(vocab_size))
        self.final_gain = nn.Parameter(torch.ones(config.width))
        self.layers = nn.ModuleList(
            DeltaLayer(config.width, history) for history in range(1, config.layers + 1)
        )
        self.project()

    def fold(self) -> Weights:
        return super().fold() | {"head_bias": self.head_bias}

    def features(
        self,
        weights: Weights,
        idx: Tensor,
        jit: Jit = eager,
        hook: SlotHook = unhooked,
        past: Sequence[KeyValues] | None = None,
    ) -> Tensor:
        config, dtype = self.config, weights["head"].dtype
        table = positions(idx, config.head_dim, dtype, past)
        x = (math.sqrt(config.width) * F.embedding(idx, weights["embedding"])).to(dtype)
        stream = slot = x = hook(0, x)
        stack = SlotStack(x, capacity=config.layers)  # no gate reads the last slot
        for k in range(1, config.layers + 1):
            gated = stack.push_and_gate(slot, weights[f"{k}.gate"])
            qkv, earlier = weights[f"{k}.qkv"], past[k - 1] if past else None
            slot = hook(k, jit(_attend)(stream, qkv, table, config.head_norm, earlier))
            ffn = jit(_feed_forward)(gated, slot, weights[f"{k}.up"], weights[f"{k}.down"])
            stream = x + ffn
        return jit(rms_as)(ffn, dtype)

    @torch.no_grad()
    def start_from_prior(self, log_frequencies: Tensor) -> None:
        self.head_bias.copy_(log_frequencies)

    @torch.no_grad()
    def project(self) -> list[nn.Parameter]:
        F.normalize(self.embedding, dim=1, out=self.embedding)
        return [self.embedding]
