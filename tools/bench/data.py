"""These rows time the input pipeline, from files on disk to batches of the 236M job's shape."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ...data.errors import OutOfData
from ...data.order.corpus import Corpus
from ...data.order.held_out import hold_out
from ...data.order.stream import Order, training_batches
from ...data.pretokenize import write_shards
from ...data.settings import DataSettings
from ...data.sources.listing import find_source
from ...data.tokenizer import Tokenizer, load_tokenizer

_ROWS = 256
_FILES = 4
_ROW_GROUPS = 16
_ROW_GROUP_DOCUMENTS = 1000
_DOCUMENT_CHARACTERS = 3000  # as in FineWeb


def data_rows(text: str, tokenizer_name: str, scratch: Path) -> Iterator[dict[str, Any]]:
    raw = DataSettings(str(scratch / "parquet"), tokenizer=tokenizer_name, validation_tokens=1024)
    shards = replace(raw, source=str(scratch / "shards"))
    tokenizer = load_tokenizer(raw)
    _write_like_fineweb(text, Path(raw.source))
    yield {"name": "data: parquet", "tokens_per_s": _ours(raw, tokenizer)}
    yield {"name": "data: parquet, the usual recipe", "tokens_per_s": _usual(raw, tokenizer)}
    write_shards(Corpus(find_source(raw.source), raw, tokenizer), shards.source)
    yield {"name": "data: token shards", "tokens_per_s": _ours(shards, tokenizer)}


def _write_like_fineweb(source: str, folder: Path) -> None:
    """Write the source's text over and over, cut anew each time so that no document repeats."""
    settings = DataSettings(source, tokenizer="bytes")
    blocks = Corpus(find_source(source), settings, load_tokenizer(settings)).blocks(0)
    sample = np.concatenate(next(blocks).documents).astype(np.uint8).tobytes().decode()
    characters = cycle([sample[at : at + 997] for at in range(0, len(sample), 997)])
    lengths = np.random.default_rng(0).geometric(997 / _DOCUMENT_CHARACTERS, _ROW_GROUP_DOCUMENTS)
    folder.mkdir()
    for file in range(_FILES):
        texts = [
            f"{file} {number} " + "".join(islice(characters, length))
            for number, length in enumerate(np.tile(lengths, _ROW_GROUPS))
        ]
        table = pa.table({"text": texts})
        pq.write_table(table, folder / f"{file}.parquet", row_group_size=_ROW_GROUP_DOCUMENTS)


def _ours(settings: DataSettings, tokenizer: Tokenizer) -> float:
    """Time one whole epoch, with shuffling, holding out, probes and hashes."""
    corpus = Corpus(find_source(settings.source), settings, tokenizer)
    validation = hold_out(corpus)
    batches = training_batches(corpus, validation, Order(seed=0, rows=_ROWS))
    began, tokens = time.perf_counter(), 0
    with suppress(OutOfData):
        for batch in batches:
            tokens += batch.inputs.size
    return tokens / (time.perf_counter() - began)


def _usual(settings: DataSettings, tokenizer: Tokenizer) -> float:
    """Time streaming `datasets`, a batched `.map` and packing, with no shuffle and no probes."""
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    import datasets

    def tokenize(rows: dict[str, Any]) -> dict[str, Any]:
        return {"ids": [ids.tolist() for ids in tokenizer.encode(rows["text"])]}

    stream = datasets.load_dataset("parquet", data_dir=settings.source, streaming=True)["train"]
    size, tokens = _ROWS * settings.context, 0
    pending: list[int] = []
    began = time.perf_counter()
    for row in stream.map(tokenize, batched=True, remove_columns=["text"]):
        pending += row["ids"]
        pending.append(tokenizer.end_of_text)
        if len(pending) >= size:
            tokens += np.array(pending[:size]).reshape(_ROWS, -1).size
            del pending[:size]
    return tokens / (time.perf_counter() - began)
