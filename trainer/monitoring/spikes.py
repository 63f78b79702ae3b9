"""This module tells a gradient spike from the usual noise, and describes it."""

import math
import statistics
from collections import deque
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from ...data.order.stream import TrainingBatch
from ...data.tokenizer import Tokenizer
from ..distributed.engine import Engine, Gradient
from ..validation import score
from .diagnostics import Dump, gradient_norms
from .metrics import Row

_HISTORY_STEPS = 100
_LEAST_HISTORY = 20
# A spike is both this many times the recent median, and this many robust deviations above it.
_RATIO = 3
_DEVIATIONS = 6
_MAD_TO_DEVIATION = 1.4826
_WORST_SEQUENCES = 3


class SpikeDetector:
    """A detector's state follows from the metrics so far, so it is the same after a resume."""

    def __init__(self, rows: Iterable[Row], most_dumps: int) -> None:
        self._history: deque[float] = deque(maxlen=_HISTORY_STEPS)  # of logarithms
        self._most_dumps = most_dumps
        self.kept: dict[int, float] = {}  # the largest spikes' norms, by step
        for row in rows:
            if "grad_norm" in row:
                norm = math.inf if row.get("skipped") else row["grad_norm"]
                self._note(row["step"], norm, row.get("spike", False))

    @property
    def usual_norm(self) -> float | None:
        return math.exp(statistics.median(self._history)) if self._history else None

    @property
    def worst_step(self) -> int | None:
        return max(self.kept, key=self.kept.__getitem__, default=None)

    def is_spike(self, step: int, gradient: Gradient) -> bool:
        norm = gradient.norm if gradient.is_finite else math.inf
        is_spike = norm == math.inf or norm > self._threshold()
        self._note(step, norm, is_spike)
        return is_spike

    def _threshold(self) -> float:
        if len(self._history) < _LEAST_HISTORY:
            return math.inf
        median = statistics.median(self._history)
        deviation = _MAD_TO_DEVIATION * statistics.median(abs(x - median) for x in self._history)
        return math.exp(min(700, median + max(math.log(_RATIO), _DEVIATIONS * deviation)))

    def _note(self, step: int, norm: float, is_spike: bool) -> None:
        if 0 < norm < math.inf:  # spikes too, so that a lasting rise becomes the usual level
            self._history.append(math.log(norm))
        if is_spike:
            ranked = sorted((self.kept | {step: norm}).items(), key=lambda item: -item[1])
            self.kept = dict(ranked[: self._most_dumps])


def measure_spike(engine: Engine, batch: Tensor, gradient: Gradient) -> Dump:
    """Measure a spike's gradient and its sequences' losses, on every rank and before the update."""
    scores = score(engine.step_loss, batch)
    assert scores is not None
    return {
        "loss": gradient.loss,
        "grad_norm": gradient.norm,
        **gradient_norms(engine),
        "sequence_losses": scores[0].mean(dim=1).tolist(),
    }


def worst_sequences(
    badness: list[float],
    batch: TrainingBatch,
    tokenizer: Tokenizer,
    count: int = _WORST_SEQUENCES,
) -> list[dict[str, Any]]:
    """Return the text and origins of the rows with the largest figures, those with NaN first."""
    rows = sorted(
        range(len(badness)), key=lambda row: (not math.isnan(badness[row]), -badness[row])
    )
    return [
        {
            "row": row,
            "text": tokenizer.decode(batch.inputs[row]),
            "documents": [
                {"file": file, "piece": chunk, "document": document}
                for file, chunk, document in batch.origins_of(row)
            ],
        }
        for row in rows[:count]
    ]


def largest_gradient(dump: Dump) -> str:
    """Name the parameter with the largest gradient in a stored dump, where null is not finite."""
    norms = dump["gradient_norms"]
    return max(norms, key=lambda name: math.inf if norms[name] is None else norms[name])
