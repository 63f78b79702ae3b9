"""Regional compilation.

A model is written as plain functions of tensors, and a `Jit` decides how each one runs. One
compiled region serves every layer, so compiling takes no longer at 24 layers than at two.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

Region = Callable[..., Any]
Jit = Callable[[Region], Region]


def eager(region: Region) -> Region:
    return region


@cache
def compiled(region: Region) -> Region:
    return torch.compile(region, fullgraph=True, dynamic=False)
