"""The loader reads all that a launch needs, in the order in which it needs it."""

from collections.abc import Iterator
from functools import partial

from .order.corpus import Corpus
from .order.held_out import CorpusStatistics, Validation, corpus_statistics, hold_out
from .order.stream import Cursor, Order, TrainingBatch, training_batches
from .order.validation_set import ValidationSet
from .prefetch import Prefetcher
from .settings import DataSettings
from .sources.listing import Source
from .tokenizer import Tokenizer

# Batches wait in memory up to the smaller of these: 256 MiB at most.
_AHEAD_TOKENS = 2**25
_AHEAD_BATCHES = 256


class Loader:
    """A loader starts reading at once. Ask it for `held_out` first, and then for batches."""

    def __init__(
        self,
        source: Source,
        settings: DataSettings,
        tokenizer: Tokenizer,
        order: Order,
        stored: ValidationSet | None,
    ) -> None:
        depth = min(_AHEAD_BATCHES, max(1, _AHEAD_TOKENS // (order.rows * settings.context)))
        self._items = Prefetcher(partial(_read, source, settings, tokenizer, order, stored), depth)

    def held_out(self) -> tuple[Validation, CorpusStatistics | None]:
        """Return the validation set and, at the start of the data only, the statistics."""
        item = self._items.get()
        assert isinstance(item, tuple)
        return item

    def next_batch(self, timeout: float | None = None) -> TrainingBatch | None:
        item = self._items.get(timeout)
        assert not isinstance(item, tuple)
        return item

    def close(self) -> None:
        self._items.close()


def _read(
    source: Source,
    settings: DataSettings,
    tokenizer: Tokenizer,
    order: Order,
    stored: ValidationSet | None,
) -> Iterator[tuple[Validation, CorpusStatistics | None] | TrainingBatch]:
    corpus = Corpus(source, settings, tokenizer)
    validation = hold_out(corpus, stored)
    yield validation, corpus_statistics(corpus, validation) if order.cursor == Cursor() else None
    yield from training_batches(corpus, validation, order)
