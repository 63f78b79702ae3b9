"""One step's loss and gradients, by the model itself and by its fast path."""

import torch
import torch.nn.functional as F

from slotstack.model.layers.base import LayerCache
from slotstack.trainer.step import FastStepLoss, Split


def plain_step(model, inputs, targets):
    value = F.cross_entropy(model(inputs).flatten(0, 1).double(), targets.flatten())
    return value, torch.autograd.grad(value, list(model.parameters()))


def fast_step(model, inputs, targets, dtype, is_compiled=False, micro_batch=2):
    value = FastStepLoss(model, Split(0, 1, micro_batch), dtype, is_compiled)(inputs, targets)
    return value, torch.autograd.grad(value, list(model.parameters()))


def relative_errors(gradients, reference):
    return torch.stack(
        [(a - b).norm() / b.norm() for a, b in zip(gradients, reference, strict=True)]
    )


@torch.no_grad()
def in_parts(model, idx, sizes):
    """Return the logits and the cache, from feeding the ids in parts of these lengths."""
    cache = [LayerCache(idx.shape[1]) for _ in model.layers]
    features = [model.features(part, cache) for part in idx.split(sizes, dim=1)]
    return model.unembed(torch.cat(features, dim=1)), cache
