"""The Delta Slot-Stack. `plain.py` has the same equations without the work saved here."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..base import Carry, LanguageModel, SlotHook
from ..config import ModelConfig
from ..fast.folding import Part, Weights
from ..fast.jit import Jit, eager
from ..fast.slots import fan_out, new_stack, push_and_gate
from ..layers.attention import LayerCache, attention, positions, split_heads
from ..layers.ops import new_matrix, rms, rms_as, rope, upcast

HeadNorm = Literal["value", "output"]


@dataclass(frozen=True)
class DeltaConfig(ModelConfig):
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


def _fold_ends(p: Weights) -> Weights:
    head = p["embedding"] * p["final_gain"]
    return {"embedding": p["embedding"], "head": head, "head_bias": p["head_bias"]}


def _scaled_to_unit_rms(rows: Tensor, dtype: torch.dtype) -> Tensor:
    return (math.sqrt(rows.shape[-1]) * rows).to(dtype)


def _attend(
    stream: Tensor, qkv: Tensor, table: Tensor, head_norm: HeadNorm, past: LayerCache | None
) -> Tensor:
    """The slot that a layer writes, (batch, length, width)."""
    q, k, v = split_heads(stream, qkv, table)
    v = rms(v) if head_norm == "value" else v
    heads = attention(rope(rms(q), table), rope(rms(k), table), v, qkv.dtype, past)
    return (rms_as(heads, qkv.dtype) if head_norm == "output" else heads).flatten(-2)


def _feed_forward(gated: Tensor, slot: Tensor, up: Tensor, down: Tensor, *x: Tensor) -> Tensor:
    """Return the FFN's output, plus slot 0 if that is given."""
    return sum(x, F.linear(gated * F.linear(slot, up), down))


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

    def ends(self, parameters: Weights) -> list[Part]:
        return [Part(parameters, _fold_ends)]

    def fold_layer(self, p: Weights) -> Weights:
        return {
            "qkv": torch.cat([p["q"], p["k"], p["v"]]),
            "gate": p["gate"] * p["gate_gain"],
            "up": p["up"] * p["up_gain"],
            "down": p["down"],
        }

    def embed(
        self, weights: Weights, idx: Tensor, jit: Jit, hook: SlotHook, position: int
    ) -> Carry:
        """Start the carry: the stream, the newest slot, and the stack of those before it.

        After those comes slot 0, once for each layer that has yet to add it to its output.
        """
        rows, depth = F.embedding(idx, weights["embedding"]), len(self.layers)
        x = hook(0, jit(_scaled_to_unit_rms)(rows, weights["head"].dtype))
        stream, newest, *residuals = fan_out(x, depth + 1, jit)
        return stream, newest, *new_stack(x, depth), *residuals  # no gate reads the last slot

    def write(
        self, weights: Weights, k: int, carry: Carry, jit: Jit, past: LayerCache | None
    ) -> Tensor:
        table = positions(carry[0], self.config.head_dim, past)
        return jit(_attend)(carry[0], weights[f"{k}.qkv"], table, self.config.head_norm, past)

    def mix(self, weights: Weights, k: int, carry: Carry, slot: Tensor, jit: Jit) -> Carry:
        _, newest, history, buffer, *residuals = carry
        history, gated = push_and_gate(history, buffer, newest, weights[f"{k}.gate"], jit)
        slot, newest = fan_out(slot, 2, jit) if residuals else (slot, slot)
        matrices = weights[f"{k}.up"], weights[f"{k}.down"]
        # The last layer has no residual, as the head reads its FFN alone.
        stream = jit(_feed_forward)(gated, slot, *matrices, *residuals[:1])
        return stream, newest, history, buffer, *residuals[1:]

    def read_out(self, weights: Weights, carry: Carry, jit: Jit) -> Tensor:
        return jit(rms_as)(carry[0], weights["head"].dtype)

    def from_slots(self, slots: Sequence[Tensor]) -> Tensor:
        """Logits from the slots that `run` kept, edited or not. Only the last FFN is computed."""
        depth, weights = len(self.layers), self.fold()
        if [slot.shape for slot in slots] != [slots[0].shape] * (depth + 1):
            raise ValueError(f"this takes {depth + 1} slots of one shape, as `run` keeps them")
        stream = self.stream_from(weights, slots[0], slots)
        return self.logits(weights, self.read_out(weights, (stream,), eager))

    def stream_from(self, weights: Weights, x: Tensor, slots: Sequence[Tensor]) -> Tensor:
        """The output of layer k, if its FFN read these as slots 0 to k."""
        buffer = torch.cat(list(slots[:-1]), dim=-1)
        k, history = len(slots) - 1, buffer[..., : -self.config.width]
        carry = x, slots[-2], history, buffer, *[x] * (len(self.layers) - k)
        return self.mix(weights, k, carry, slots[-1], eager)[0]

    def gate_blocks(self) -> Iterator[tuple[int, int, slice]]:
        """(layer k, slot j, the columns of gate k that read slot j)."""
        width = self.config.width
        for k in range(1, len(self.layers) + 1):
            for j in range(k):
                yield k, j, slice(j * width, (j + 1) * width)

    def readings(self, weights: Weights, slots: Sequence[Tensor]) -> dict[str, Tensor]:
        # (gates, slots): the length of what each block of each gate makes of its slot
        norms = weights["head_bias"].new_zeros(len(self.layers), len(self.layers))
        for k, j, columns in self.gate_blocks():
            block = weights[f"{k}.gate"][:, columns]
            norms[k - 1, j] = upcast(slots[j] @ block.T).norm(dim=-1).mean()
        return {"block_norms": norms}

    @torch.no_grad()
    def start_from_prior(self, log_frequencies: Tensor) -> None:
        self.head_bias.copy_(log_frequencies)

    @torch.no_grad()
    def project(self) -> list[nn.Parameter]:
        F.normalize(self.embedding, dim=1, out=self.embedding)
        return [self.embedding]
