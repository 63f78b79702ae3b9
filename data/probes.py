"""The seven probe tokens are questions put among the inputs, with their answers as targets."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .seeding import SeededGenerator

Ids = NDArray[np.int32]
Indices = NDArray[np.int64]

# How far back the answer lies, or for `dup` the token in question.
LAGS = {"self": 0, "prev": 1, "first": 0, "dup": 1, "b16": 16, "b128": 128, "b512": 512}
PROBES = tuple(LAGS)
_SELF, _FIRST, _DUP = (PROBES.index(name) for name in ("self", "first", "dup"))
_LAG = np.array([*LAGS.values()])
_EARLIEST = np.array([1, 1, 1, 2, 16, 128, 512])  # position 0 stays text, as `first` asks for it
_TRIES = 64  # then a probe with no place, such as `dup` where no token repeats, is left out


def insert_probes(
    windows: NDArray[np.integer[Any]], rate: float, first_id: int, generator: SeededGenerator
) -> tuple[Ids, Ids]:
    """Make inputs and targets, (rows, context), from text windows, (rows, context + 1)."""
    inputs, targets = windows[:, :-1].astype(np.int32), windows[:, 1:].astype(np.int32)
    probes = _place(windows, rate, generator)
    # From left to right, each probe pushes the rest of its row along by one.
    for row, position, kind, answer in sorted(
        zip(*(each.tolist() for each in probes), strict=True)
    ):
        row_inputs, row_targets = inputs[row, position:], targets[row, position:]
        row_inputs[1:], row_targets[1:] = row_inputs[:-1], row_targets[:-1]
        row_inputs[0] = first_id + kind
        row_targets[0] = first_id + kind if kind == _SELF else windows[row, answer]
    return inputs, targets


def _place(
    windows: NDArray[np.integer[Any]], rate: float, generator: SeededGenerator
) -> tuple[Indices, ...]:
    """Return each probe's row, position and kind, and its answer's index in the row's window.

    A probe draws its row and kind once, and its position until that has an answer. Thus a kind
    with few valid positions still gets an equal share of the rate.
    """
    height, context = len(windows), windows.shape[1] - 1
    possible = np.flatnonzero(context > _EARLIEST)
    count = int(rate * height * context + generator.uniform(1)[0]) if len(possible) else 0
    rows, kinds = generator.below(height, count), possible[generator.below(len(possible), count)]
    positions, answers = np.zeros((2, count), np.int64)
    unplaced = np.ones(count, bool)
    tries = 0
    while unplaced.any():
        touched = np.bincount(rows[unplaced], minlength=height) > 0
        if (tries := tries + 1) <= _TRIES:
            earliest = _EARLIEST[kinds[unplaced]]
            positions[unplaced] = earliest + generator.below(context - earliest, len(earliest))
        else:
            rows, positions, kinds, answers, unplaced = (
                each[~unplaced] for each in (rows, positions, kinds, answers, unplaced)
            )
        these = touched[rows]  # a probe that moves shifts the text, so its row is checked again
        answers[these] = _answers(windows, rows[these], positions[these], kinds[these])
        unplaced[these] = answers[these] < 0
    return rows, positions, kinds, answers


def _answers(
    windows: NDArray[np.integer[Any]], rows: Indices, positions: Indices, kinds: Indices
) -> Indices:
    """Return the index of each probe's answer in its window, or -1 where it cannot stand."""
    width = windows.shape[1]
    starts = rows * width
    taken, owners = np.unique(starts + positions, return_index=True)
    before_row = np.searchsorted(taken, starts)

    def text_index(at: Indices) -> Indices:
        """Return the index of the text at these positions once probes are in, or -1 at a probe."""
        before, is_probe = _find(taken, starts + at)
        return np.where(is_probe, -1, at - (before - before_row))

    answers = text_index(np.where(kinds == _FIRST, 0, positions - _LAG[kinds]))
    answers[kinds == _SELF] = 0

    dup = np.flatnonzero(kinds == _DUP)
    asked, text = answers[dup], windows[rows[dup]]
    earlier = (text == text[np.arange(len(dup)), asked, None]) & (np.arange(width) < asked[:, None])
    follower = width - earlier[:, ::-1].argmax(axis=1)
    # If the follower is the very token that a probe pushed along, it was the probe that followed.
    pushed = taken - (np.arange(len(taken)) - before_row[owners])
    is_pushed = _find(pushed, starts[dup] + follower)[1]
    answers[dup] = np.where(earlier.any(axis=1) & ~is_pushed, follower, -1)

    owned = np.full(len(rows), -1)  # of two probes that drew one position, only one has it
    owned[owners] = answers[owners]
    return owned


def _find(ordered: Indices, values: Indices) -> tuple[Indices, NDArray[np.bool_]]:
    """For each value, count the smaller ones in `ordered`, and say whether it is there itself."""
    smaller = np.searchsorted(ordered, values)
    return smaller, ordered.take(smaller, mode="clip") == values
