"""Folding turns stored parameters into a step's weights, and unfolding takes gradients back."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .jit import Jit, for_any_shape

Weights = dict[str, Tensor]
Fold = Callable[[Weights], Weights]


@dataclass(frozen=True)
class Part:
    """A part holds parameters that are folded together, such as one layer's."""

    parameters: Weights
    fold: Fold  # a pure function of them
    prefix: str = ""  # of the weights' names

    def weights(self, dtype: torch.dtype, uncast: frozenset[str], jit: Jit) -> Weights:
        """Return the weights, cut loose from the parameters and cast unless named in `uncast`."""
        folded = jit(_folded)(self.fold, self._values(), dtype, uncast)
        return {self.prefix + name: weight.detach() for name, weight in folded.items()}

    def gradients(self, terms: list[Weights], scale: Tensor, jit: Jit) -> Weights:
        """Return the parameters' gradients, if the weights' are `scale` times the terms' sum."""
        terms = [{name.removeprefix(self.prefix): term[name] for name in term} for term in terms]
        return jit(_unfolded)(self.fold, self._values(), terms, scale)

    def _values(self) -> Weights:
        # The compiler would fix a parameter's shape, and each gate has its own.
        return {name: parameter.detach() for name, parameter in self.parameters.items()}


@for_any_shape
def _folded(fold: Fold, values: Weights, dtype: torch.dtype, uncast: frozenset[str]) -> Weights:
    return {name: w if name in uncast else w.to(dtype) for name, w in fold(values).items()}


@for_any_shape
def _unfolded(fold: Fold, values: Weights, terms: list[Weights], scale: Tensor) -> Weights:
    # Compiled, the weights themselves are never computed here.
    weights, backward, *_ = torch.func.vjp(fold, values)
    totals = {
        name: scale * sum(term[name].to(weight.dtype) for term in terms)
        for name, weight in weights.items()
    }
    return backward(totals)[0]
