"""A fast path's gradients are summed over micro-batches, and then handed to the parameters."""

from typing import Any

import torch
from torch import Tensor

from ..model.fast.folding import Part, Weights
from ..model.fast.jit import Jit


class GradientSums:
    """This sums the weights' gradients over a step's earlier micro-batches, in float32 or more."""

    def __init__(self, jit: Jit) -> None:
        self._jit = jit
        self._sums: Weights = {}

    def add(self, loss: Tensor, weights: Weights) -> None:
        """Run one micro-batch's backward pass."""
        gradients = torch.autograd.grad(loss, list(weights.values()))
        with torch.no_grad():
            if self._sums:
                self._jit(_add)(list(self._sums.values()), gradients)
            else:
                self._sums = dict(zip(weights, self._jit(_upcast)(gradients), strict=True))

    def take_scale(self, scale: Tensor) -> Tensor:
        """Keep the gradient of the summed loss for `unfold`, and pass 1 on in its place.

        The last micro-batch then has the scale of the earlier ones, which ran before it was known.
        """
        self._scale = scale
        return torch.ones_like(scale)

    def unfold(self, part: Part, last: Weights) -> Weights:
        """Return the whole step's gradients for a part's parameters, and free its sums."""
        earlier = {name: self._sums.pop(name) for name in last if name in self._sums}
        return part.gradients([last, earlier] if earlier else [last], self._scale, self._jit)


def _upcast(gradients: tuple[Tensor, ...]) -> list[Tensor]:
    sums = [
        torch.empty_like(each, dtype=torch.promote_types(each.dtype, torch.float32))
        for each in gradients
    ]
    torch._foreach_copy_(sums, gradients)
    return sums


def _add(sums: list[Tensor], gradients: tuple[Tensor, ...]) -> None:
    torch._foreach_add_(sums, gradients)


class TiedWeights(dict[str, Tensor]):
    """These are the last micro-batch's weights. Looking one up ties its part to the parameters.

    Of the nodes that are ready, autograd runs the newest. A part that is tied just before its
    layer runs is thus unfolded just after that layer's backward pass, and not at the very end.
    """

    def __init__(self, folded: list[tuple[Part, Weights]], sums: GradientSums) -> None:
        super().__init__()
        self._untied = {name: (part, weights) for part, weights in folded for name in weights}
        self._sums = sums

    def __missing__(self, name: str) -> Tensor:
        part, weights = self._untied[name]
        tied = _Tie.apply(part, weights, self._sums, *part.parameters.values())
        self.update(zip(weights, tied, strict=True))
        return self[name]


class _Tie(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, part: Part, weights: Weights, sums: GradientSums, *parameters: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.part, ctx.names, ctx.sums = part, list(weights), sums
        return tuple(weight.detach() for weight in weights.values())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        unfolded = ctx.sums.unfold(ctx.part, dict(zip(ctx.names, gradients, strict=True)))
        return None, None, None, *(unfolded[name] for name in ctx.part.parameters)
