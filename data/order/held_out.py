"""Before training, this finds the validation set, the unigram prior and the token budget."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import xxhash
from numpy.typing import NDArray

from ..errors import DataError
from ..probes import Ids, insert_probes
from ..seeding import Purpose, SeededGenerator
from ..sources.listing import find_source
from ..tokenizer import Tokens
from .corpus import Corpus
from .overlap import Overlap, Remains
from .sampling import Sample, draw_sample
from .validation_set import ValidationSet
from .windows import Batch, joined, windows_of

_PRIOR_TOKENS = 2**22
# Probes are scored on part of the validation text, at a rate that gives each kind some hundreds.
_PROBE_WINDOWS = 256
_LEAST_PROBE_RATE = 0.01


@dataclass(frozen=True, eq=False)
class Validation:
    documents: ValidationSet
    text: Batch
    probes: Batch | None  # None where the job trains without probes


@dataclass(frozen=True)
class CorpusStatistics:
    log_frequencies: NDArray[np.float64]  # add-one, over the whole vocabulary
    training_tokens: int  # in one epoch
    is_exact: bool

    def unigram_loss(self, targets: Ids) -> float:
        return float(-self.log_frequencies[targets].mean())


@lru_cache(1)  # one sample serves the validation set and the statistics
def _sample(corpus: Corpus) -> Sample:
    return draw_sample(corpus, corpus.settings.validation_tokens + 1 + _PRIOR_TOKENS)


def draw_validation_set(corpus: Corpus) -> ValidationSet:
    settings, needed = corpus.settings, corpus.settings.validation_tokens + 1
    if apart := settings.validation_source:
        source = find_source(apart, version=settings.version)
        sample = draw_sample(Corpus(source, settings.for_source(apart), corpus.tokenizer), needed)
    else:
        sample = _sample(corpus)
    found = ValidationSet.of(sample, needed, corpus.tokenizer)
    if (count := found.token_count) < needed:
        raise DataError(
            f"data.{'validation_' * bool(apart)}source has {count:,} tokens in all, too few "
            f"to hold out data.validation_tokens={settings.validation_tokens}"
        )
    return found


def hold_out(corpus: Corpus, stored: ValidationSet | None = None) -> Validation:
    """Cut a run's own validation set into sequences, or else one that is drawn now."""
    settings, tokenizer = corpus.settings, corpus.tokenizer
    documents = stored or draw_validation_set(corpus)
    tokens = documents.joined(tokenizer.end_of_text, settings.validation_tokens)
    windows, probes = windows_of(tokens, settings.context), None
    if settings.probe_rate:
        rate = max(settings.probe_rate, _LEAST_PROBE_RATE)
        generator = SeededGenerator(Purpose.HELD_OUT_PROBES)
        some = windows[:: -(-len(windows) // _PROBE_WINDOWS)]
        probes = Batch(*insert_probes(some, rate, tokenizer.text_vocab_size, generator))
    text = Batch(windows[:, :-1].astype(np.int32), windows[:, 1:].astype(np.int32))
    return Validation(documents, text, probes)


@lru_cache(1)
def validation_filter(corpus: Corpus, validation: Validation) -> Callable[[list[Tokens]], Remains]:
    """Return the function that takes validation text out of a chunk's documents."""
    digest: Callable[..., int] = xxhash.xxh3_64_intdigest
    held_out = validation.documents.split()
    digests = frozenset(map(digest, held_out))
    overlap = Overlap(held_out, corpus.tokenizer) if corpus.settings.version > 1 else None

    def cut(documents: list[Tokens]) -> Remains:
        is_copy = [digest(each) in digests for each in documents]
        others = [number for number, is_one in enumerate(is_copy) if not is_one]
        found = overlap([documents[number] for number in others]).items() if overlap else ()
        copies: Remains = {number: [] for number, is_one in enumerate(is_copy) if is_one}
        return copies | {others[place]: pieces for place, pieces in found}

    return cut


def corpus_statistics(corpus: Corpus, validation: Validation) -> CorpusStatistics:
    sample, tokenizer = _sample(corpus), corpus.tokenizer
    _sample.cache_clear()
    cut = validation_filter(corpus, validation)
    remains = [cut(chunk.tokens) for chunk in sample.chunks]
    kept, lost, count = [], 0, 0
    for chunk, place in sample.order:
        pieces = remains[chunk].get(place, [document := sample.chunks[chunk].tokens[place]])
        size = sum(len(each) + 1 for each in pieces)
        kept += pieces if count < _PRIOR_TOKENS else []
        lost, count = lost + len(document) + 1 - size, count + size
    if not count:
        raise DataError(
            "no document is left to train on after validation and its copies; "
            "lower data.validation_tokens"
        )
    prior = joined(kept, tokenizer.end_of_text)[:_PRIOR_TOKENS]
    counts = 1 + np.bincount(prior, minlength=tokenizer.vocab_size)
    training_tokens = max(count, sample.source_tokens - lost)
    return CorpusStatistics(np.log(counts / counts.sum()), training_tokens, sample.is_whole)
