"""A study can take these measures of each finished run, beside its validation loss."""

from collections.abc import Callable

import torch

from ...data.sources.built_in import RECALL, RECALL_CONTEXT, RECALL_MARK, RECALL_PAIRS
from ...trainer.errors import JobError
from ..runs.trained import Trained

_LONG_CONTEXT = 4096


def loss_by_position(trained: Trained) -> dict[str, float]:
    return trained.evaluate(context=_LONG_CONTEXT)["loss_by_position"]


def recall(trained: Trained) -> dict[str, float]:
    """Measure accuracy on each document's first question, which no earlier answer helps with."""
    if not trained.data or (trained.data.source, trained.context) != (RECALL, RECALL_CONTEXT):
        raise JobError(f"recall is measured on {RECALL}, with data.context={RECALL_CONTEXT}")
    model, (inputs, targets) = trained.model, trained.batch(trained.tokens())
    mark = int(trained.tokenizer.encode([RECALL_MARK])[0][0])
    micro_batches = zip(inputs.split(256), targets.split(256), strict=True)
    margins = torch.cat([model.scores(*rows)[1] for rows in micro_batches])
    rows, at_mark = (inputs == mark).nonzero().T
    is_right = (margins[rows, at_mark + 1] > 0).double()
    return {f"{n} pairs": is_right[at_mark == 2 * n + 1].mean().item() for n in RECALL_PAIRS}


MEASURES: dict[str, Callable[[Trained], dict[str, float]]] = {
    "positions": loss_by_position,
    "recall": recall,
}
