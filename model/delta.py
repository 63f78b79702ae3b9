"""The Delta Slot-Stack. `plain.py` has the same equations without the work saved here."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .base import LanguageModel, Weights
from .jit import Jit, eager
from .ops import rms, rope, rope_table
from .slots import SlotStack

HeadNorm = Literal["value", "output"]
# Is shown each slot as it is written, with its number, and returns the one to go on with.
SlotHook = Callable[[int, Tensor], Tensor]


@dataclass(frozen=True)
class DeltaConfig:
    kind: Literal["slotstack"] = "slotstack"
    width: int = 1280
    layers: int = 10
    head_dim: int = 128
    head_norm: HeadNorm = "value"  # normalise each head's values, or its output

    def __post_init__(self) -> None:
        for name in ("width", "layers", "head_dim"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 1, not {getattr(self, name)}")
        if self.width % self.head_dim:
            raise ValueError(f"width {self.width} is not a multiple of head_dim {self.head_dim}")
        if self.head_dim % 2:
            raise ValueError(f"head_dim {self.head_dim} must be even, as RoPE turns pairs")

    @property
    def heads(self) -> int:
        return self.width // self.head_dim


def _matrix(outputs: int, inputs: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(outputs, inputs).normal_(std=0.5 / math.sqrt(inputs)))


class DeltaLayer(nn.Module):
    """The parameters of a layer whose gate reads `history` slots. Matrices are (out, in)."""

    def __init__(self, width: int, history: int) -> None:
        super().__init__()
        self.q = _matrix(width, width)
        self.k = _matrix(width, width)
        self.v = _matrix(width, width)
        self.gate = _matrix(width, history * width)
        self.up = _matrix(width, width)
        self.down = _matrix(width, width)
        self.gate_gain = nn.Parameter(torch.ones(history * width))
        self.up_gain = nn.Parameter(torch.ones(width))

    def fold(self) -> Weights:
        return {
            "qkv": torch.cat([self.q, self.k, self.v]),
            "gate": self.gate * self.gate_gain,
            "up": self.up * self.up_gain,
            "down": self.down,
        }


def _attend(stream: Tensor, qkv: Tensor, table: Tensor, head_norm: HeadNorm) -> Tensor:
    """The slot that a layer writes, (batch, length, width)."""
    head_dim = 2 * table.shape[-1]
    q, k, v = F.linear(stream, qkv).unflatten(-1, (3, -1, head_dim)).unbind(-3)
    q, k = rope(rms(q), table), rope(rms(k), table)
    if head_norm == "value":
        v = rms(v)
    q, k, v = (part.to(stream.dtype).transpose(1, 2) for part in (q, k, v))
    heads = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)
    if head_norm == "output":
        heads = rms(heads).to(stream.dtype)
    return heads.flatten(-2)


def _feed_forward(gated: Tensor, slot: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return F.linear(gated * F.linear(slot, up), down)


def _read_out(ffn: Tensor) -> Tensor:
    return rms(ffn).to(ffn.dtype)


class DeltaLM(LanguageModel):
    """With no arguments, the 236M model. Layers count from 1 and heads from 0."""

    def __init__(self, config: DeltaConfig | None = None, vocab_size: int = 50_304) -> None:
        super().__init__()
        self.config = config = config or DeltaConfig()
        self.vocab_size = vocab_size
        self.embedding = nn.Parameter(torch.randn(vocab_size, config.width))
        self.head_bias = nn.Parameter(torch.zeros(vocab_size))
        self.final_gain = nn.Parameter(torch.ones(config.width))
        self.layers = nn.ModuleList(
            DeltaLayer(config.width, history) for history in range(1, config.layers + 1)
        )
        self.project()

    def fold(self) -> Weights:
        weights = {
            "embedding": self.embedding,
            "head": self.embedding * self.final_gain,
            "head_bias": self.head_bias,
        }
        for number, layer in enumerate(self.layers, start=1):
            assert isinstance(layer, DeltaLayer)
            weights |= {f"{number}.{name}": weight for name, weight in layer.fold().items()}
        return weights

    def features(
        self, weights: Weights, idx: Tensor, jit: Jit = eager, hook: SlotHook = lambda _, slot: slot
    ) -> Tensor:
        config, dtype = self.config, weights["head"].dtype
        table = rope_table(idx.shape[1], config.head_dim, idx.device, dtype)
        x = (math.sqrt(config.width) * F.embedding(idx, weights["embedding"])).to(dtype)
        stream = slot = x = hook(0, x)
        stack = SlotStack(x, capacity=config.layers)  # no gate reads the last slot
        for k in range(1, config.layers + 1):
            gated = stack.push_and_gate(slot, weights[f"{k}.gate"])
            slot = hook(k, jit(_attend)(stream, weights[f"{k}.qkv"], table, config.head_norm))
            ffn = jit(_feed_forward)(gated, slot, weights[f"{k}.up"], weights[f"{k}.down"])
            stream = x + ffn
        return jit(_read_out)(ffn)

    def run(self, idx: Tensor, keep_slots: bool = False) -> tuple[Tensor, list[Tensor]]:
        """Logits and, on request, the slots: 0 is the embedding and k is what layer k wrote."""
        slots = []

        def keep(_: int, slot: Tensor) -> Tensor:
            if keep_slots:
                slots.append(slot)
            return slot

        return self._hooked_logits(idx, keep), slots

    def intervene(self, idx: Tensor, edits: Sequence[tuple[int, int, Tensor | None]]) -> Tensor:
        """Logits with heads' outputs replaced.

        An edit is (layer, head, value). The value broadcasts to (batch, length, head_dim), and
        None zeroes the head.
        """
        config = self.config
        for layer, head, _ in edits:
            if not (1 <= layer <= config.layers and 0 <= head < config.heads):
                raise ValueError(
                    f"there is no head {head} in layer {layer}: layers are 1 to {config.layers} "
                    f"and heads 0 to {config.heads - 1}"
                )

        def edit(number: int, slot: Tensor) -> Tensor:
            for layer, head, value in edits:
                if layer == number:
                    slot = slot.clone()
                    heads = slot.unflatten(-1, (config.heads, config.head_dim))
                    heads[:, :, head] = 0 if value is None else value
            return slot

        return self._hooked_logits(idx, edit)

    def _hooked_logits(self, idx: Tensor, hook: SlotHook) -> Tensor:
        weights = self.fold()
        return self.logits(weights, self.features(weights, idx, hook=hook))

    def flops_per_token(self, context: int) -> int:
        # Two for each multiply-add, forward and twice backward. Causal attention does half of
        # the two context-long products. The embedding counts once, as the head.
        in_matrices = sum(weight.numel() for weight in self.parameters() if weight.ndim == 2)
        return 6 * in_matrices + 6 * self.config.layers * self.config.width * context

    @torch.no_grad()
    def start_from_prior(self, log_frequencies: Tensor) -> None:
        self.head_bias.copy_(log_frequencies)

    @torch.no_grad()
    def project(self) -> list[nn.Parameter]:
        F.normalize(self.embedding, dim=1, out=self.embedding)
        return [self.embedding]
