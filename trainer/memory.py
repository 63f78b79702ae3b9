"""`train.micro_batch: auto`."""

import torch
from torch import Tensor

from ..model import LanguageModel
from ..model.loss import chunk_tokens

# Past this many tokens a pass is no faster for being larger.
_ENOUGH_TOKENS = {"cuda": 32_768, "cpu": 2048}
# Float32 parameters, two moments, gradient sums, and the engine's gradients and master copy (24);
# weights and one pass's gradients in the compute type (up to 8).
_BYTES_A_PARAMETER = 32
_HEADROOM = 0.85  # for fragments and the backward pass's own tensors


def saved_bytes(model: LanguageModel, dtype: torch.dtype, context: int) -> int:
    """What one sequence keeps for its backward pass, measured uncompiled, which keeps more."""
    weights = {name: each.requires_grad_() for name, each in model.weights(dtype).items()}
    storages: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    idx = torch.zeros(1, context, dtype=torch.long, device=weights["head"].device)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model.features(weights, idx)
    for weight in weights.values():
        storages.pop(weight.untyped_storage().data_ptr(), None)
    return sum(storages.values())


def fixed_bytes(model: LanguageModel, device: torch.device) -> int:
    """What training takes whatever the micro-batch."""
    one_chunk_of_logits = 12 * chunk_tokens(device) * model.vocab_size
    return _BYTES_A_PARAMETER * model.parameter_count() + one_chunk_of_logits


def largest_micro_batch(model: LanguageModel, dtype: torch.dtype, context: int, memory: int) -> int:
    """In sequences. A power of two, so that a small change in free memory does not move it."""
    device = next(model.parameters()).device
    most = _ENOUGH_TOKENS[device.type] // context
    room = _HEADROOM * memory - fixed_bytes(model, device)
    fitting = min(most, int(room // saved_bytes(model, dtype, context)))
    return 1 << (max(1, fitting).bit_length() - 1)
