"""One step's loss and gradient: a rank's rows, taken in micro-batches."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..model import LanguageModel
from ..model.jit import Jit
from ..model.loss import IGNORED, with_gradients


@dataclass(frozen=True)
class Split:
    """How rows are shared among ranks, and a rank's share among passes of one fixed size.

    Rows that do not come out even are made up with unscored ones. A compiled pass thus never
    sees a new shape, and any batch runs on any number of ranks.
    """

    rank: int
    ranks: int
    micro_batch: int

    @classmethod
    def even(cls, rank: int, ranks: int, rows: int, most: int) -> "Split":
        """With as few passes of at most `most` rows as will do, and the least padding."""
        share = -(-rows // ranks)
        return cls(rank, ranks, -(-share // -(-share // most)))

    def passes(self, rows: int) -> int:
        return -(-rows // (self.ranks * self.micro_batch))

    def micro_batches(self, inputs: Tensor, targets: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """As many on each rank. Rank r has rows r, r + ranks, and so on."""
        height = self.passes(len(inputs)) * self.micro_batch

        def share(rows: Tensor, filler: int) -> tuple[Tensor, ...]:
            mine = rows[self.rank :: self.ranks].long()
            return F.pad(mine, (0, 0, 0, height - len(mine)), value=filler).split(self.micro_batch)

        return zip(share(inputs, 0), share(targets, IGNORED), strict=True)


class StepLoss(nn.Module):
    """A whole step, as the one forward and backward pass that an engine sees.

    The weights are folded and cast once, and their gradients summed in float32 over the
    micro-batches. The engine's backward pass only unfolds that sum, so gradients cross the wire
    once a step under every engine.
    """

    def __init__(self, model: LanguageModel, split: Split, dtype: torch.dtype, jit: Jit) -> None:
        super().__init__()
        self.model, self.split, self.dtype, self.jit = model, split, dtype, jit

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """From the global batch, a loss whose mean over the ranks is the batch's mean loss."""
        total, gradients = self._accumulate(inputs, targets)
        folded = list(self.model.fold().values())
        return with_gradients(total, folded, gradients) * (self.split.ranks / inputs.numel())

    def _accumulate(self, inputs: Tensor, targets: Tensor) -> tuple[Tensor, list[Tensor]]:
        weights = self.model.weights(self.dtype)
        leaves = [weight.requires_grad_() for weight in weights.values()]
        losses: list[Tensor] = []
        sums: list[Tensor] = []
        for micro_batch in self.split.micro_batches(inputs, targets):
            loss = self.model.summed_loss(weights, *micro_batch, self.jit)
            gradients = torch.autograd.grad(loss, leaves)
            if sums:
                torch._foreach_add_(sums, gradients)
            else:
                sums = [gradient.to(loss.dtype) for gradient in gradients]
            del gradients  # or they would stay through the next pass
            losses.append(loss.detach())
        return torch.stack(losses).sum(), sums
