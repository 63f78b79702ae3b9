"""A fast path computes an architecture's loss from the same parameters, with less work.

Only training and validation use one. An architecture that has none trains through `torch.compile`.
"""

from ..architectures.delta import DeltaLM
from ..architectures.transformer import TransformerLM
from ..architectures.zeropoint import ZeroPointLM
from ..base import LanguageModel
from .base import FastPath
from .delta import FastDelta
from .transformer import FastTransformer
from .zeropoint import FastZeroPoint

# By exact class: a subclass may have other equations, which its parent's fast path would ignore.
FAST_PATHS: dict[type[LanguageModel], type[FastPath]] = {
    DeltaLM: FastDelta,
    TransformerLM: FastTransformer,
    ZeroPointLM: FastZeroPoint,
}
