"""Validation loss on plain text, and each probe's loss and accuracy apart from it."""

from collections.abc import Callable

import torch

from ..data.held_out import Validation
from ..data.probes import PROBES
from ..data.windows import Batch
from ..model.loss import IGNORED
from .ranks import Ranks
from .step import StepLoss


class Validator:
    def __init__(
        self, validation: Validation, first_probe_id: int, step_loss: StepLoss, ranks: Ranks
    ) -> None:
        self._validation, self._first_probe_id = validation, first_probe_id
        self._step_loss, self._ranks = step_loss, ranks

    def measure(self, should_stop: Callable[[], bool]) -> dict[str, float] | None:
        """None if it was cut short. All ranks ask `should_stop` together, before each pass."""
        metrics = {}
        if (text := self._totals(self._validation.text, should_stop)) is None:
            return None
        count, loss, _ = text[0]
        metrics["val_loss"] = loss / count
        if self._validation.probes:
            if (probed := self._totals(self._validation.probes, should_stop)) is None:
                return None
            for name, (count, loss, hits) in zip(PROBES, probed[1:], strict=True):
                if count:
                    metrics[f"probe/{name}/loss"] = loss / count
                    metrics[f"probe/{name}/accuracy"] = hits / count
        return metrics

    def _totals(self, batch: Batch, should_stop: Callable[[], bool]) -> list[list[float]] | None:
        """[count, summed loss, hits] at text positions, and then at each probe's."""
        step, device = self._step_loss, self._ranks.device
        weights = step.model.weights(step.dtype)
        rows = (torch.from_numpy(each).to(device) for each in (batch.inputs, batch.targets))
        kinds = torch.arange(1 + len(PROBES), device=device)[:, None]
        totals = torch.zeros(len(kinds), 3, dtype=torch.float64, device=device)
        for inputs, targets in step.split.micro_batches(*rows):
            if should_stop():
                return None
            losses, hits = step.model.scores(weights, inputs, targets, step.jit)
            kind = (inputs.flatten() - self._first_probe_id + 1).clamp(min=0)
            values = torch.stack([targets != IGNORED, losses, hits], dim=-1).flatten(0, 1)
            totals += (kind == kinds).double() @ values.double()
        torch.distributed.all_reduce(totals)
        return totals.tolist()
