"""The training batches are a function of the source, the data settings, the seed and the step."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import OutOfData
from ..probes import insert_probes
from ..seeding import Purpose, SeededGenerator
from ..tokenizer import Tokens
from .corpus import Corpus, Origins
from .held_out import Validation, validation_filter
from .windows import Batch, joined, windows_of


@dataclass(frozen=True)
class Cursor:
    """A cursor says where the next batch starts. It is all the state that the data has."""

    epoch: int = 0
    shelf: int = 0  # the file group, under the name that checkpoints store
    block: int = 0
    token: int = 0


@dataclass(frozen=True)
class Order:
    """An order gives the batches' seed and size, and the one to begin with."""

    seed: int
    rows: int
    cursor: Cursor = Cursor()
    first_step: int = 1


@dataclass(frozen=True)
class TrainingBatch(Batch):
    step: int
    batch_hash: str
    cursor_after: Cursor
    origins: Origins  # of each row's documents, row after row
    row_starts: NDArray[np.int64]  # in `origins`, and then its length

    def origins_of(self, row: int) -> list[list[Any]]:
        return self.origins[self.row_starts[row] : self.row_starts[row + 1]].tolist()


def training_batches(
    corpus: Corpus, validation: Validation, order: Order
) -> Iterator[TrainingBatch]:
    """Yield batches. The cursor moves once for every `mix_steps`, which are read together."""
    settings, tokenizer, seed = corpus.settings, corpus.tokenizer, order.seed
    step, before, mixed = order.first_step, order.cursor, settings.mix_steps
    origins: list[Origins] = []  # from the document that the cursor is in, to the last one read
    blocks = _blocks(corpus, validation, seed, order.cursor, origins)
    for tokens, after in _spans(blocks, mixed * order.rows * settings.context):
        windows = windows_of(tokens, settings.context)
        # Each end-of-text among the targets opens the next document.
        opening_rows = np.flatnonzero(tokens[1:] == tokenizer.end_of_text) // settings.context
        pending = np.concatenate(origins) if origins[1:] else origins[0]
        origins[:] = [pending[len(opening_rows) :]]
        group, done = divmod(step - 1, mixed)
        dealt = np.arange(len(windows))
        if mixed > 1:
            dealt = dealt[SeededGenerator(Purpose.MIXING, seed, group).permutation(len(windows))]
        for rows in dealt.reshape(mixed, -1)[done:]:
            generator = SeededGenerator(Purpose.TRAINING_PROBES, seed, step)
            batch = Batch(
                *insert_probes(
                    windows[rows], settings.probe_rate, tokenizer.text_vocab_size, generator
                )
            )
            first, last = np.searchsorted(opening_rows, [rows, rows + 1])
            starts = np.append(0, np.cumsum(counts := last - first + 1))
            documents = np.repeat(first - starts[:-1], counts) + np.arange(starts[-1])
            cursor = before if step % mixed else after
            yield TrainingBatch(
                batch.inputs,
                batch.targets,
                step,
                batch.digest(),
                cursor,
                pending[documents],
                starts,
            )
            step += 1
        before = after
    raise OutOfData(
        f"the data ran out before step {step}, with data.passes={settings.passes}; "
        "raise data.passes to go over it again in a new order"
    )


def _blocks(
    corpus: Corpus, validation: Validation, seed: int, start: Cursor, origins: list[Origins]
) -> Iterator[tuple[Tokens, Cursor]]:
    """Yield each block's tokens from the cursor on and where they begin, adding to `origins`."""
    end_of_text = corpus.tokenizer.end_of_text
    for epoch in range(start.epoch, corpus.settings.passes):
        for block in corpus.blocks(
            Purpose.TRAINING_ORDER,
            seed,
            epoch,
            group=start.shelf,
            block=start.block,
            look_ahead=True,
            cut=validation_filter(corpus, validation),
        ):
            tokens = joined(block.documents, end_of_text)
            behind = np.count_nonzero(tokens[1 : start.token + 1] == end_of_text)
            origins.append(block.origins[behind:])
            yield tokens[start.token :], Cursor(epoch, block.group, block.number, start.token)
            start = Cursor()
        start = Cursor()


def _spans(blocks: Iterator[tuple[Tokens, Cursor]], length: int) -> Iterator[tuple[Tokens, Cursor]]:
    """Yield runs of length + 1 tokens that overlap by one, and where each one's last token is."""
    carried: list[Tokens] = []
    missing = length
    for tokens, at in blocks:
        used = 0
        while used + missing < len(tokens):
            span = np.concatenate([*carried, tokens[used : used + missing + 1]])
            used, carried, missing = used + missing, [], length
            yield span, Cursor(at.epoch, at.shelf, at.block, at.token + used)
        carried.append(tokens[used:].copy())  # a view would keep the whole block alive
        missing -= len(tokens) - used
