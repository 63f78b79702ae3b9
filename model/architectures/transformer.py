"""The baseline: Llama's block, sized to have as many parameters as a given slot-stack."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..base import Carry, LanguageModel, SlotHook
from ..config import ModelConfig
from ..fast.folding import Part, Weights
from ..fast.jit import Jit
from ..layers.attention import LayerCache, attention, positions, split_heads
from ..layers.ops import new_matrix, rms_as, rope
from .delta import DeltaConfig

_NEAR_ENOUGH = 0.005


@dataclass(frozen=True)
class TransformerConfig(ModelConfig):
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


def _fold_ends(p: Weights) -> Weights:
    embedding, no_bias = p["embedding"], torch.zeros_like(p["embedding"][:, 0])
    return {"embedding": embedding, "head": embedding * p["final_gain"], "head_bias": no_bias}


def _carry(stream: Tensor, dtype: torch.dtype) -> Carry:
    """Return the stream and its RMSNorm, which is cheapest where the stream is written."""
    return stream, rms_as(stream, dtype)


def _attend(normed: Tensor, qkv: Tensor, table: Tensor, past: LayerCache | None) -> Tensor:
    """The heads' outputs side by side, (batch, length, width)."""
    q, k, v = split_heads(normed, qkv, table)
    return attention(rope(q, table), rope(k, table), v, qkv.dtype, past).flatten(-2)


def _mix(stream: Tensor, heads: Tensor, o: Tensor, gate_up: Tensor, down: Tensor) -> Carry:
    stream, normed = _carry(stream + F.linear(heads, o), o.dtype)
    gate, up = F.linear(normed, gate_up).chunk(2, dim=-1)
    return _carry(stream + F.linear(F.silu(gate) * up, down), o.dtype)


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

    def ends(self, parameters: Weights) -> list[Part]:
        return [Part(parameters, _fold_ends)]

    def fold_layer(self, p: Weights) -> Weights:
        return {
            "qkv": torch.cat([p["q"], p["k"], p["v"]]) * p["attention_gain"],
            "o": p["o"],
            "gate_up": torch.cat([p["gate"], p["up"]]) * p["ffn_gain"],
            "down": p["down"],
        }

    def embed(
        self, weights: Weights, idx: Tensor, jit: Jit, hook: SlotHook, position: int
    ) -> Carry:
        # The stream stays in float32, as under autocast: it sums two terms a layer.
        return jit(_carry)(hook(0, F.embedding(idx, weights["embedding"])), weights["head"].dtype)

    def write(
        self, weights: Weights, k: int, carry: Carry, jit: Jit, past: LayerCache | None
    ) -> Tensor:
        table = positions(carry[0], self.config.head_dim, past)
        return jit(_attend)(carry[1], weights[f"{k}.qkv"], table, past)

    def mix(self, weights: Weights, k: int, carry: Carry, slot: Tensor, jit: Jit) -> Carry:
        matrices = (weights[f"{k}.{name}"] for name in ("o", "gate_up", "down"))
        return jit(_mix)(carry[0], slot, *matrices)

    def read_out(self, weights: Weights, carry: Carry, jit: Jit) -> Tensor:
        return carry[1]
