"""Sampling, with each layer's keys and values kept from token to token."""

from collections.abc import Iterator, Sequence

import torch

from .attention import KeyValues
from .base import LanguageModel


@torch.no_grad()
def generate(
    model: LanguageModel,
    prompt: Sequence[int],
    context: int,
    choices: int,
    temperature: float = 0,
    top_k: int | None = None,
    seed: int = 0,
) -> Iterator[int]:
    """Ids below `choices`, without end. When the context is full, its older half is forgotten."""
    weights = model.fold()
    generator = torch.Generator().manual_seed(seed)
    tokens = unseen = list(prompt)[-context:]
    past = [KeyValues(context) for _ in model.layers]
    while True:
        idx = torch.tensor([unseen], device=weights["head"].device)
        features = model.features(weights, idx, past=past)
        logits = model.logits(weights, features[0, -1])[:choices].cpu()
        best, ids = logits.topk(min(top_k or choices, choices) if temperature else 1)
        chances = ((best - best[0]).double() / (temperature or 1)).softmax(0)
        yield (token := int(ids[torch.multinomial(chances, 1, generator=generator)]))
        tokens, unseen = [*tokens, token], [token]
        if len(tokens) > context:
            tokens = unseen = tokens[-max(1, context // 2) :]
            past = [KeyValues(context) for _ in model.layers]
