"""`generate` samples a model's continuation of a prompt."""

from collections.abc import Iterator, Sequence

import torch

from .base import LanguageModel
from .layers.base import LayerCache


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
    """Yield ids below `choices`, without end.

    When the context is full, its older half is forgotten, unless the model has a fixed state.
    """

    def new_cache() -> list[LayerCache] | None:
        return [LayerCache(context) for _ in model.layers] if model.supports_cache else None

    generator, device = torch.Generator().manual_seed(seed), model.device
    tokens, cache = list(prompt if model.has_fixed_state else prompt[-context:]), new_cache()
    while True:
        unseen = torch.tensor([tokens[cache[0].length if cache else 0 :]], device=device)
        logits = model.unembed(model.features(unseen, cache)[:, -1:])[0, 0, :choices].cpu()
        best, ids = logits.topk(min(top_k or choices, choices) if temperature else 1)
        chances = ((best - best[0]).double() / (temperature or 1)).softmax(0)
        yield (token := int(ids[torch.multinomial(chances, 1, generator=generator)]))
        tokens.append(token)
        if len(tokens) > context and not model.has_fixed_state:
            tokens, cache = tokens[-max(1, context // 2) :], new_cache()
