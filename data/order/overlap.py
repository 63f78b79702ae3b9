"""`Overlap` finds validation text within training documents, however it is cut or wrapped.

Texts are compared by their tokens, without white space or case. A *step* is as many tokens as
hold about 16 letters. Every run of three steps in the validation text is indexed, and a training
text is looked up once a step, so any shared stretch of four steps is seen.
"""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from ..seeding import Purpose, SeededGenerator
from ..tokenizer import Tokenizer, Tokens
from .windows import joined

Hashes = NDArray[np.uint64]
Places = NDArray[np.int64]
Remains = dict[int, list[Tokens]]  # by a document's number, where it is not trained on whole

# Stored cursors depend on all of these.
_STEP_LETTERS = 16
_WINDOW_STEPS = 3
_SEEN_STEPS = _WINDOW_STEPS + 1
_LONG_STEPS = 12  # a stretch this long counts, and a line of boilerplate is shorter

_LOW_BYTE = np.uint64(0xFF)


@lru_cache(1)
def _spellings(tokenizer: Tokenizer) -> tuple[Tokens, Places]:
    """Number the tokens by their letters, with 0 for white space, and count those letters."""
    letters = [b"".join(each.split()).lower() for each in tokenizer.token_bytes]
    if tokenizer.unknown is not None:  # which to some tokenizers is a line end too
        letters[tokenizer.unknown] = b""
    numbers = {b"": 0}
    spellings = np.array([numbers.setdefault(each, len(numbers)) for each in letters], np.uint32)
    spellings[tokenizer.end_of_text] = len(numbers)
    return spellings, np.array([*map(len, letters)])


class _BloomFilter:
    """This rules out nearly every absent hash with one read of memory, where a search takes 23."""

    _BITS = np.uint64(1) << SeededGenerator(Purpose.OVERLAP).below(64, 4 * 2**12).astype(np.uint64)
    _PATTERNS = np.bitwise_or.reduce(_BITS.reshape(4, -1))  # of four bits, which a hash sets

    def __init__(self, hashes: Hashes) -> None:
        bits = max(1, len(hashes).bit_length() - 2)
        self._shift, self._words = np.uint64(64 - bits), np.zeros(2**bits, np.uint64)
        for some in np.array_split(hashes, 16):
            np.bitwise_or.at(self._words, *self._locate(some))

    def _locate(self, hashes: Hashes) -> tuple[Places, Hashes]:
        choices = (hashes >> np.uint64(28)).view(np.int64) & (len(self._PATTERNS) - 1)
        return (hashes >> self._shift).view(np.int64), self._PATTERNS.take(choices)

    def may_have(self, hashes: Hashes) -> NDArray[np.bool_]:
        places, patterns = self._locate(hashes)
        return self._words.take(places) & patterns == patterns


class Overlap:
    """A shared stretch counts if it is long, or is half of either of its two documents.

    It is cut out of the training document, which is dropped if no more than half remains.
    """

    def __init__(self, held_out: list[Tokens], tokenizer: Tokenizer) -> None:
        self._end, (self._spellings, letters) = tokenizer.end_of_text, _spellings(tokenizer)
        stream, places, ids, starts = self._without_spaces(held_out)
        counts = np.bincount(stream[places], minlength=len(letters))
        counts[self._end] = 0
        letters_a_token = max(1, int(counts @ letters) / max(1, int(counts.sum())))
        self._step = step = max(1, round(_STEP_LETTERS / letters_a_token))
        self._factors = SeededGenerator(Purpose.OVERLAP).bits(_SEEN_STEPS * step + 2) | np.uint64(1)
        self._short = np.unique(self._short_hashes(ids, starts)[1])
        self._index = np.concatenate([*self._entries(ids, starts), [~np.uint64(0)]])
        self._index.sort()
        self._bloom = _BloomFilter(self._index)

    def _without_spaces(self, documents: list[Tokens]) -> tuple[Tokens, Places, Tokens, Places]:
        """Join documents, each after a mark, and leave out the tokens that are white space.

        Return the whole stream, the places and the spellings of the tokens that are left, and
        where among those each mark is, followed by their number.
        """
        stream = joined(documents, self._end)
        spellings = self._spellings.take(stream)
        places = np.flatnonzero(spellings != 0)
        marks = np.cumsum([0, *(len(each) + 1 for each in documents)])
        return stream, places, spellings.take(places), np.searchsorted(places, marks)

    def _window_hashes(self, ids: Tokens) -> Hashes:
        step, factors = self._step, self._factors
        steps = ids[: len(ids) // step * step].reshape(-1, step).astype(np.uint64) @ factors[:step]
        return (steps[:-2] * factors[-1] + steps[1:-1] * factors[-2] + steps[2:]) & ~_LOW_BYTE

    def _short_hashes(self, ids: Tokens, starts: Places) -> tuple[Places, Hashes]:
        """Return the documents that are too short for a window, and a hash of each."""
        lengths, most = np.diff(starts) - 1, _SEEN_STEPS * self._step
        short, offsets = np.flatnonzero(lengths < most), np.arange(most)
        padded = ids.take(starts[short, None] + 1 + offsets, mode="clip")
        padded[offsets >= lengths[short, None]] = 0
        return short, padded.astype(np.uint64) @ self._factors[:most]

    def _entries(self, ids: Tokens, starts: Places) -> Iterator[Hashes]:
        """Yield each window's hash. Its low byte says how many steps a stretch needs to count."""
        step, needed = self._step, self._needed(starts).astype(np.uint64)
        for offset in range(step):
            hashes = self._window_hashes(ids[offset:])
            firsts = offset + step * np.arange(len(hashes))
            owners = np.searchsorted(starts, firsts, "right") - 1
            is_within = (firsts > starts[owners]) & (
                firsts + _WINDOW_STEPS * step <= starts[owners + 1]
            )
            yield (hashes | needed[owners])[is_within]

    def _needed(self, starts: Places) -> Places:
        return np.minimum(_LONG_STEPS, -(-(np.diff(starts) - 1) // (2 * self._step)))

    def __call__(self, documents: list[Tokens]) -> Remains:
        """Return what may be trained on of each document that has validation text."""
        if not documents:
            return {}
        stream, places, ids, starts = self._without_spaces(documents)
        short, hashes = self._short_hashes(ids, starts)
        remains: Remains = {number: [] for number in short[np.isin(hashes, self._short)].tolist()}
        margin, cuts = _SEEN_STEPS * self._step, dict[int, list[int]]()
        for number, first, last in self._stretches(ids, starts):
            cuts.setdefault(number, []).extend([first - margin, last + margin])
        for number, edges in cuts.items():
            begin, end = starts[number] + 1, starts[number + 1]
            kept = np.reshape([begin, *edges, end], (-1, 2)).tolist()
            kept = [(first, last) for first, last in kept if last - first >= margin]
            if 2 * sum(last - first for first, last in kept) <= end - begin:
                kept = []
            remains[number] = [stream[places[first] : places[last - 1] + 1] for first, last in kept]
        return remains

    def _stretches(self, ids: Tokens, starts: Places) -> list[list[int]]:
        """Return the document, the start and the end of each shared stretch that counts."""
        hashes = self._window_hashes(ids)
        hits = np.flatnonzero(self._bloom.may_have(hashes))
        found = self._index[np.searchsorted(self._index, hashes[hits])]
        is_hit = found & ~_LOW_BYTE == hashes[hits]
        if not is_hit.any():
            return []
        hits, needed = hits[is_hit], (found[is_hit] & _LOW_BYTE).astype(np.int64)
        owners = np.searchsorted(starts, hits * self._step, "right") - 1
        # A stretch goes on over a gap, as a word at the start of a line may have other tokens.
        gaps = np.diff(hits, prepend=-2 * _LONG_STEPS)
        is_first = (gaps > _LONG_STEPS) | (np.diff(owners, prepend=-1) > 0)
        firsts = np.flatnonzero(is_first)
        covered = np.where(is_first, _WINDOW_STEPS, np.minimum(gaps, _WINDOW_STEPS))
        least = np.minimum(
            np.minimum.reduceat(needed, firsts), self._needed(starts)[owners[firsts]]
        )
        ends = np.maximum.reduceat(hits, firsts) + _WINDOW_STEPS
        stretches = np.stack([owners[firsts], hits[firsts] * self._step, ends * self._step], axis=1)
        return stretches[np.add.reduceat(covered, firsts) >= least].tolist()
