"""Random draws are functions of a key, so that there is no generator state to store.

Only the raw bits are used. NumPy keeps those the same in every version, which it does not promise
for `Generator`'s methods, and a run may be resumed on a machine with another NumPy.
"""

from enum import IntEnum

import numpy as np
from numpy.typing import NDArray


class Purpose(IntEnum):
    """A purpose is the first part of a key. Stored cursors depend on these numbers."""

    TRAINING_ORDER = 1
    HELD_OUT_ORDER = 2
    TRAINING_PROBES = 3
    HELD_OUT_PROBES = 4
    RECALL = 5
    ANALYSIS = 6
    MINIMAL_PAIRS = 7
    TREEBANK_SPLIT = 8
    MIXING = 9
    OVERLAP = 10


class SeededGenerator:
    def __init__(self, *key: int) -> None:
        # The length goes in because SeedSequence ignores trailing zeros.
        self._bits = np.random.PCG64(np.random.SeedSequence([len(key), *key]))

    def bits(self, count: int) -> NDArray[np.uint64]:
        return self._bits.random_raw(count)

    def uniform(self, count: int) -> NDArray[np.float64]:
        return (self._bits.random_raw(count) >> np.uint64(11)) * 2.0**-53

    def below(self, limit: int | NDArray[np.int64], count: int) -> NDArray[np.int64]:
        return (self.uniform(count) * limit).astype(np.int64)

    def permutation(self, count: int) -> list[int]:
        return np.argsort(self._bits.random_raw(count), kind="stable").tolist()
