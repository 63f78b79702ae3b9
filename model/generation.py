"""Sampling, with each layer's past kept from token to token."""

from collections import deque
from collections.abc import Iterator, Sequence

import torch

from .base import LanguageModel
from .layers.attention import LayerCache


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
    """Ids below `choices`, without end.

    When the context is full, its older half is forgotten, unless the model has a fixed state.
    """
    weights = model.fold()
    generator = torch.Generator().manual_seed(seed)
    unseen = list(prompt if model.has_fixed_state else prompt[-context:])
    recent = deque(unseen, maxlen=max(1, context // 2))
    past = [LayerCache(context) for _ in model.layers]
    while True:
        idx = torch.tensor([unseen], device=weights["head"].device)
        features = model.features(weights, idx, past=past)
        logits = model.logits(weights, features[0, -1])[:choices].cpu()
        best, ids = logits.topk(min(top_k or choices, choices) if temperature else 1)
        chances = ((best - best[0]).double() / (temperature or 1)).softmax(0)
        yield (token := int(ids[torch.multinomial(chances, 1, generator=generator)]))
        recent.append(token)
        unseen = [token]
        if past[0].length == context and not model.has_fixed_state:
            unseen, past = list(recent), [LayerCache(context) for _ in model.layers]
