"""Regional compilation, and recomputation.

A model is written as plain functions of tensors, and a `Jit` decides how each one runs. One
compiled region serves every layer, so compiling takes no longer at 24 layers than at two.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

Region = Callable[..., Any]
Jit = Callable[[Region], Region]


def eager(region: Region) -> Region:
    return region


@cache
def compiled(region: Region) -> Region:
    return torch.compile(region, fullgraph=True, dynamic=False)


def recomputing(jit: Jit) -> Jit:
    """Regions keep only their inputs, and run again in the backward pass."""
    return lambda region: partial(
        checkpoint, jit(region), use_reentrant=False, preserve_rng_state=False
    )
