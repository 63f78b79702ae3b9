"""One step's loss and gradient: a rank's rows, taken in micro-batches."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..model import LanguageModel
from ..model.fast.jit import Jit
from ..model.fast.loss import IGNORED
from .accumulation import GradientSums, TiedWeights


@dataclass(frozen=True)
class Split:
    """How rows are shared among ranks, and a rank's share among passes of one fixed size.

    Rows that do not come out even are made up with unscored ones. A compiled pass thus never
    sees a new shape, and any batch runs on any number of ranks.
    """

    rank: int
    world_size: int
    micro_batch: int

    @classmethod
    def even(cls, rank: int, ranks: int, rows: int, most: int) -> "Split":
        """With as few passes of at most `most` rows as will do, and the least padding."""
        share = -(-rows // ranks)
        return cls(rank, ranks, -(-share // -(-share // most)))

    def accumulation_steps(self, rows: int) -> int:
        return -(-rows // (self.world_size * self.micro_batch))

    def micro_batches(self, inputs: Tensor, targets: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """As many on each rank. Rank r has rows r, r + ranks, and so on."""
        height = self.accumulation_steps(len(inputs)) * self.micro_batch

        def share(rows: Tensor, filler: int) -> tuple[Tensor, ...]:
            mine = rows[self.rank :: self.world_size].long()
            return F.pad(mine, (0, 0, 0, height - len(mine)), value=filler).split(self.micro_batch)

        return zip(share(inputs, 0), share(targets, IGNORED), strict=True)


class StepLoss(nn.Module):
    """A whole step, as the one forward and backward pass that an engine sees.

    The weights are folded and cast once. All micro-batches but the last are differentiated here,
    and their gradients summed in float32. The engine's backward pass is the last one's. Layer by
    layer it adds those sums and unfolds them, so the engine can send one layer's gradients while
    the next one's are computed.
    """

    def __init__(self, model: LanguageModel, split: Split, dtype: torch.dtype, jit: Jit) -> None:
        super().__init__()
        self.model, self.split, self.dtype, self.jit = model, split, dtype, jit
        self._parts = model.parts()

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """Return this rank's share of the global batch's mean loss."""
        model, jit = self.model, self.jit
        with torch.no_grad():
            folded = [(part, part.weights(self.dtype, model.UNCAST, jit)) for part in self._parts]
        leaves = {name: w.requires_grad_() for _, weights in folded for name, w in weights.items()}
        *earlier, last = self.split.micro_batches(inputs, targets)
        sums, losses = GradientSums(jit), []
        for micro_batch in earlier:
            loss = model.summed_loss(leaves, *micro_batch, jit)
            sums.add(loss, leaves)
            losses.append(loss.detach())
        losses.append(model.summed_loss(TiedWeights(folded, sums), *last, jit))
        total = torch.stack(losses).sum()
        total.register_hook(sums.take_scale)
        return total / inputs.numel()
