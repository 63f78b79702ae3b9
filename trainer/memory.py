"""`train.micro_batch: auto`."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from ..model import LanguageModel
from ..model.jit import Jit, eager, recomputing
from ..model.loss import chunk_tokens

# Past this many tokens a pass is no faster for being larger.
_ENOUGH_TOKENS = {"cuda": 32_768, "cpu": 2048}
# Float32 parameters, two moments, gradient sums, and the engine's gradients and master copy (24);
# weights and one pass's gradients in the compute type (up to 8).
_BYTES_A_PARAMETER = 32
_HEADROOM = 0.85  # for fragments and the backward pass's own tensors


def kept_for_backward(forward: Callable[[], object], weights: Iterable[Tensor]) -> int:
    """The bytes that autograd keeps of a forward pass, apart from the weights."""
    storages: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        forward()
    for weight in weights:
        storages.pop(weight.untyped_storage().data_ptr(), None)
    return sum(storages.values())


def sequence_bytes(model: LanguageModel, dtype: torch.dtype, context: int, recompute: bool) -> int:
    """What one sequence takes in a pass, measured uncompiled, which keeps more."""
    weights = {name: each.requires_grad_() for name, each in model.weights(dtype).items()}
    idx = torch.zeros(1, context, dtype=torch.long, device=weights["head"].device)

    def kept(jit: Jit) -> int:
        return kept_for_backward(lambda: model.features(weights, idx, jit), weights.values())

    # While it is recomputed, one layer has all of its activations.
    return kept(recomputing(eager)) + kept(eager) // len(model.layers) if recompute else kept(eager)


def fixed_bytes(model: LanguageModel, device: torch.device) -> int:
    """What training takes whatever the micro-batch."""
    one_chunk_of_logits = 12 * chunk_tokens(device) * model.vocab_size
    return _BYTES_A_PARAMETER * model.parameter_count() + one_chunk_of_logits


def largest_micro_batch(
    model: LanguageModel, dtype: torch.dtype, context: int, recompute: bool, memory: int
) -> int:
    """In sequences. A power of two, so that a small change in free memory does not move it."""
    device = next(model.parameters()).device
    most = _ENOUGH_TOKENS[device.type] // context
    room = _HEADROOM * memory - fixed_bytes(model, device)
    fitting = min(most, int(room // sequence_bytes(model, dtype, context, recompute)))
    return 1 << (max(1, fitting).bit_length() - 1)
