"""Before training, this reads the validation text, the unigram prior and the token budget.

All three come from the start of one fixed order of the source, which no seed changes.
"""

from contextlib import closing
from dataclasses import dataclass
from itertools import compress

import numpy as np
import xxhash
from numpy.typing import NDArray

from ..errors import DataError
from ..probes import Ids, insert_probes
from ..seeding import Purpose, SeededGenerator
from ..sources.listing import find_source
from ..tokenizer import Tokens
from .corpus import Corpus
from .windows import Batch, joined, windows_of

_PRIOR_TOKENS = 2**22
# Probes are scored on part of the validation text, at a rate that gives each kind some hundreds.
_PROBE_WINDOWS = 256
_LEAST_PROBE_RATE = 0.01


@dataclass(frozen=True)
class Validation:
    text: Batch
    probes: Batch | None  # None where the job trains without probes
    digests: frozenset[int]  # of its documents

    def may_train_on(self, documents: list[Tokens]) -> list[bool]:
        """Say which documents are not held out. They go by content, so a copy is held out too."""
        return [_digest(each) not in self.digests for each in documents]


@dataclass(frozen=True)
class CorpusStatistics:
    log_frequencies: NDArray[np.float64]  # add-one, over the whole vocabulary
    training_tokens: int  # in one epoch
    is_exact: bool

    def unigram_loss(self, targets: Ids) -> float:
        return float(-self.log_frequencies[targets].mean())


def _digest(document: Tokens) -> int:
    return xxhash.xxh3_64_intdigest(document)  # type: ignore[arg-type]


def leading_documents(corpus: Corpus, tokens: int) -> list[Tokens]:
    """Return the first documents in the fixed order, up to this many tokens."""
    documents = []
    with closing(corpus.blocks(Purpose.HELD_OUT_ORDER)) as blocks:
        for document in (document for block in blocks for document in block.documents):
            documents.append(document)
            if (tokens := tokens - 1 - len(document)) <= 0:
                break
    return documents


def hold_out(corpus: Corpus) -> Validation:
    settings, tokenizer = corpus.settings, corpus.tokenizer
    needed = settings.validation_tokens + 1
    if apart := settings.validation_source:
        corpus = Corpus(find_source(apart), settings, tokenizer)
    documents = leading_documents(corpus, needed)
    tokens = joined(documents, tokenizer.end_of_text)[:needed]
    if len(tokens) < needed:
        raise DataError(
            f"data.{'validation_' * bool(apart)}source has {len(tokens):,} tokens in all, too few "
            f"to hold out data.validation_tokens={settings.validation_tokens}"
        )
    windows = windows_of(tokens, settings.context)
    probes = None
    if settings.probe_rate:
        rate = max(settings.probe_rate, _LEAST_PROBE_RATE)
        generator = SeededGenerator(Purpose.HELD_OUT_PROBES)
        some = windows[:: -(-len(windows) // _PROBE_WINDOWS)]
        probes = Batch(*insert_probes(some, rate, tokenizer.text_vocab_size, generator))
    text = Batch(windows[:, :-1].astype(np.int32), windows[:, 1:].astype(np.int32))
    return Validation(text, probes, frozenset(map(_digest, documents)))


def corpus_statistics(corpus: Corpus, validation: Validation) -> CorpusStatistics:
    tokenizer = corpus.tokenizer
    counts = np.ones(tokenizer.vocab_size)
    seen = sampled = 0
    share, is_exact = 0.0, False
    with closing(corpus.blocks(Purpose.HELD_OUT_ORDER)) as blocks:
        for block in blocks:
            kept = compress(block.documents, validation.may_train_on(block.documents))
            sample = joined(list(kept), tokenizer.end_of_text)
            counts += np.bincount(sample[: _PRIOR_TOKENS - sampled], minlength=len(counts))
            seen += sum(map(len, block.documents)) + len(block.documents)
            share += block.share
            if (sampled := sampled + len(sample)) >= _PRIOR_TOKENS:
                break
        else:
            is_exact = True
    if not sampled:
        raise DataError(
            "no document is left to train on after validation; lower data.validation_tokens"
        )
    is_exact = is_exact or share > 1 - 1e-9
    training_tokens = sampled if is_exact else round(seen / share) - (seen - sampled)
    return CorpusStatistics(np.log(counts / counts.sum()), training_tokens, is_exact)
