"""`slotstack golden` prints a small ZeroPoint and what it computes, for checking a port."""

from dataclasses import asdict
from typing import Any

import torch

from ..model import ZeroPointConfig, ZeroPointLM
from ..model.layers.base import LayerCache

_CONFIG = ZeroPointConfig(width=8, layers=2, head_dim=4, slots=3)
_VOCAB, _TOKENS = 11, 70  # two chunks and a part
_STATES_AFTER = (1, 2, 32, 33, _TOKENS)


@torch.no_grad()
def golden() -> dict[str, Any]:
    """Run the model token by token in float64, on weights that any float type holds exactly."""
    generator = torch.Generator().manual_seed(0)
    model = ZeroPointLM(_CONFIG, _VOCAB).double()
    for name, parameter in model.named_parameters():
        steps = torch.randint(-64, 65, parameter.shape, generator=generator)
        parameter.copy_(steps / (16 if name.endswith("decay") else 64))
    inputs = torch.randint(_VOCAB, (_TOKENS,), generator=generator)
    cache = [LayerCache(0) for _ in model.layers]
    logits, states = [], {}
    for seen, token in enumerate(inputs, start=1):
        logits.append(model.unembed(model.features(token.view(1, 1), cache)))
        if seen in _STATES_AFTER:
            states[seen] = [each.stored[0].tolist() for each in cache if each.stored is not None]
    return {
        "model": asdict(_CONFIG),
        "vocab_size": _VOCAB,
        "weights": {name: each.tolist() for name, each in model.named_parameters()},
        "inputs": inputs.tolist(),
        "states": states,
        "logits": torch.cat(logits)[:, 0].tolist(),
    }
