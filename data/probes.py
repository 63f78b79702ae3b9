"""The seven probe tokens: questions put among the inputs, whose answers are their targets."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .draws import Draws

Ids = NDArray[np.int32]
Indices = NDArray[np.int64]

PROBES = ("self", "prev", "first", "dup", "b16", "b128", "b512")
_SELF, _FIRST, _DUP = (PROBES.index(name) for name in ("self", "first", "dup"))
_LAG = np.array([0, 1, 0, 0, 16, 128, 512])
_EARLIEST = np.array([1, 1, 1, 2, 16, 128, 512])  # position 0 stays text, as `first` asks for it
_TRIES = 64  # then a probe with no place, such as `dup` where no token repeats, is left out


def insert_probes(
    windows: NDArray[np.integer[Any]], rate: float, first_id: int, draws: Draws
) -> tuple[Ids, Ids]:
    """Inputs and targets, (rows, context), from text windows, (rows, context + 1).

    Each probe draws its row and kind once, and its position until that has an answer. Thus a kind
    with few valid positions still gets an equal share of the rate.
    """
    height, context = len(windows), windows.shape[1] - 1
    inputs, targets = windows[:, :-1].astype(np.int32), windows[:, 1:].astype(np.int32)
    possible = np.flatnonzero(context > _EARLIEST)
    if not len(possible):
        return inputs, targets
    count = int(rate * height * context + draws.uniform(1)[0])
    rows, kinds = draws.below(height, count), possible[draws.below(len(possible), count)]
    positions = np.zeros(count, np.int64)
    unplaced = np.ones(count, bool)
    tries = 0
    while unplaced.any():
        touched = np.unique(rows[unplaced])
        if (tries := tries + 1) <= _TRIES:
            earliest = _EARLIEST[kinds[unplaced]]
            positions[unplaced] = earliest + draws.below(context - earliest, len(earliest))
        else:
            rows, kinds, positions = rows[~unplaced], kinds[~unplaced], positions[~unplaced]
        # A probe that moves shifts the text, so its whole row is laid out and checked again.
        these = np.isin(rows, touched)
        inputs[touched], targets[touched], answered = _lay_out(
            windows[touched],
            np.searchsorted(touched, rows[these]),
            positions[these],
            kinds[these],
            first_id,
        )
        unplaced = np.zeros(len(rows), bool)
        unplaced[these] = ~answered
    return inputs, targets


def _lay_out(
    windows: NDArray[np.integer[Any]],
    rows: Indices,
    positions: Indices,
    kinds: Indices,
    first_id: int,
) -> tuple[Ids, Ids, NDArray[np.bool_]]:
    """Inputs, targets, and for each probe whether it has its own position and an answer."""
    shape = len(windows), windows.shape[1] - 1
    column = np.arange(shape[1], dtype=np.int32)
    owner = np.full(shape, -1, np.int32)
    owner[rows, positions] = np.arange(len(rows))
    is_text = owner < 0
    fits = column < is_text.sum(axis=1, dtype=np.int32, keepdims=True)
    inputs, targets = np.empty(shape, np.int32), np.empty(shape, np.int32)
    inputs[is_text], targets[is_text] = windows[:, :-1][fits], windows[:, 1:][fits]
    inputs[rows, positions] = first_id + kinds

    answer_at = np.where(kinds == _FIRST, 0, positions - _LAG[kinds])
    answered = owner[rows, positions] == np.arange(len(rows))

    dup = kinds == _DUP
    asked_at = positions[dup] - 1
    asked = inputs[rows[dup], asked_at]
    earlier = (inputs[rows[dup]] == asked[:, None]) & (column < asked_at[:, None])
    after_latest = shape[1] - earlier[:, ::-1].argmax(axis=1)
    answer_at[dup] = np.minimum(after_latest, asked_at)
    answered[dup] &= earlier.any(axis=1) & (asked < first_id)

    targets[rows, positions] = inputs[rows, answer_at]
    return inputs, targets, answered & (is_text[rows, answer_at] | (kinds == _SELF))
