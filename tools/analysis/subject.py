"""A subject is a model and the text that it is examined on."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from ...data.order.windows import windows_of
from ...data.probes import insert_probes
from ...data.seeding import Purpose, SeededGenerator
from ...data.tokenizer import Tokens
from ...model.scoring import cross_entropy
from ...model.trace import Trace
from ...trainer.errors import JobError
from ..runs.trained import Trained

Result = dict[str, Any]
Change = Callable[[Trace], Tensor]  # reruns a trace with something altered

TEXT = "text"
TOKENS = 32_768
MICRO_BATCH_TOKENS = 4096
_PROBE_RATE = 0.02
_TEXT_STRIDE = 8  # logits cost a quarter of a pass, so text is scored at every eighth position


class Inapplicable(JobError):
    """The analysis needs something that this model or request lacks."""


class Subject:
    def __init__(self, trained: Trained, text: Tokens) -> None:
        self.model, self.tokenizer, self.step = trained.model, trained.tokenizer, trained.step
        self.context, self.text = trained.context, text
        self.device = self.model.device
        self.heads = [
            (layer, head)
            for layer in range(1, len(self.model.layers) + 1)
            for head in range(self.model.config.heads)
        ]
        self.probe_ids = self.tokenizer.probe_ids if trained.has_probes else {}
        if len(text) <= 2 * self.context:
            raise JobError(
                f"the text has {len(text) - 1:,} tokens, and the analyses need two sequences of "
                f"{self.context}; see --tokens and --source"
            )

    @classmethod
    def open(
        cls,
        name: str,
        step: int | None = None,
        source: str | None = None,
        column: str | None = None,
        tokens: int = TOKENS,
    ) -> "Subject":
        """Open a run, a checkpoint's folder or an export, with its validation text or `source`."""
        trained = Trained.open(name, step)
        return cls(trained, trained.tokens(source, column, tokens))

    def beside(self, name: str) -> "Subject":
        """Open another model on the same text."""
        other = Trained.open(name)
        if (other.tokenizer.fingerprint, other.context) != (
            self.tokenizer.fingerprint,
            self.context,
        ):
            raise JobError(
                f"{name} has another tokenizer or context, so it cannot get the same text"
            )
        return Subject(other, self.text)

    def require_gates(self, analysis: str) -> None:
        if not self.model.gate_blocks():
            raise Inapplicable(
                f"`{analysis}` examines gates that read a stack of slots, "
                f"and a {self.model.config.kind} has none"
            )

    def probed(self, draw: int = 0) -> Tensor:
        """Put probes in the text, and return inputs and targets, (2, rows, context)."""
        windows, rate = windows_of(self.text, self.context), _PROBE_RATE * bool(self.probe_ids)
        generator = SeededGenerator(Purpose.ANALYSIS, draw)
        batch = insert_probes(windows, rate, self.tokenizer.text_vocab_size, generator)
        return torch.from_numpy(np.stack(batch)).long().to(self.device)

    def micro_batches(self, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """Split (rows, length) tensors into as many rows as are run at once."""
        rows = max(1, MICRO_BATCH_TOKENS // tensors[0].shape[1])
        return zip(*(each.split(rows) for each in tensors), strict=True)

    @cached_property
    def _sample(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return inputs, targets, and which positions are scored."""
        inputs, targets = self.probed()
        row, position = (torch.arange(size, device=self.device) for size in inputs.shape)
        is_probe = inputs >= self.tokenizer.text_vocab_size
        return inputs, targets, is_probe | ((row[:, None] + position) % _TEXT_STRIDE == 0)

    @torch.no_grad()
    def sweep(self, changes: Sequence[Change], label: str) -> "Effects":
        """Measure how far each change moves the loss at the scored positions."""
        inputs, _, read = self._sample
        batches, parts = list(self.micro_batches(*self._sample)), []
        with tqdm(desc=label, total=len(batches) * len(changes), disable=None, leave=False) as bar:
            for idx, targets, scored in batches:
                trace, losses = Trace(self.model, idx, scored), []
                for change in (Trace.edited, *changes):
                    logits = self.model.unembed(change(trace))
                    losses.append(cross_entropy(logits, targets[scored])[0].cpu())
                    bar.update(change is not Trace.edited)
                parts.append(torch.stack(losses))
        asked = inputs[read].cpu()
        groups = {TEXT: asked < self.tokenizer.text_vocab_size}
        groups |= {name: asked == id_ for name, id_ in self.probe_ids.items() if id_ in asked}
        return Effects(torch.cat(parts, dim=1).double(), groups, read.nonzero()[:, 0].cpu())

    def by_layer(self, values: Sequence[Any]) -> list[list[Any]]:
        """Turn a value for each of `heads` into a row for each layer."""
        width = self.model.config.heads
        return [list(values[start : start + width]) for start in range(0, len(values), width)]


class Effects:
    """This holds how far some changes move the loss, for the text and for each probe."""

    def __init__(self, losses: Tensor, groups: dict[str, Tensor], rows: Tensor) -> None:
        self._changes, self._groups, self._rows = losses[1:] - losses[0], groups, rows
        self.clean = {name: losses[0, where].mean().item() for name, where in groups.items()}
        self.counts = {name: int(where.sum()) for name, where in groups.items()}
        self.loss_changes: dict[str, list[float]] = {
            name: self._changes[:, where].mean(1).tolist() for name, where in groups.items()
        }

    def by_sequence(self, group: str) -> Tensor:
        """Sum the loss changes by sequence, (sequences, changes), for resampling."""
        where = self._groups[group]
        present, rows = self._rows[where].unique(return_inverse=True)
        sums = self._changes.new_zeros(len(present), len(self._changes))
        return sums.index_add_(0, rows, self._changes[:, where].T)
