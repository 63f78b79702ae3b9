"""Token shards hold a source's files and chunks, tokenized and otherwise as they were.

Nothing is shuffled or held out yet, so one set serves every seed, context and validation size.
A shard is a parquet file with one row, in a row group of its own, for each chunk.
"""

from collections.abc import Iterable
from functools import partial
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel

from ..errors import DataError
from ..settings import DataSettings
from ..sources.files import SourceFile
from ..tokenizer import Tokenizer
from . import parquet
from .chunks import Documents, Fetched, Parts

FORMAT = 1
SUFFIX = ".tokens"
INDEX_FILE = "slotstack-shards.json"
_SCHEMA = pa.schema({"tokens": pa.binary(), "lengths": pa.binary(), "text_bytes": pa.binary()})
_LENGTH = np.dtype("<u4")


class Index(BaseModel, frozen=True):
    format: int = FORMAT
    source: dict[str, Any]  # the record of the text, so a run can move from text to shards
    column: str
    text_documents: str
    tokenizer: str
    tokenizer_fingerprint: str
    separator: str | None = None
    version: int = 1  # the `data.version` by which the text was cut and encoded

    def shard_names(self) -> list[str]:
        return [f"{number:08}{SUFFIX}" for number in range(len(self.source["files"]))]

    def check_fits(self, settings: DataSettings, tokenizer: Tokenizer) -> None:
        if self.tokenizer_fingerprint != tokenizer.fingerprint:
            raise DataError(
                f"the shards were made with tokenizer {self.tokenizer}, "
                f"and data.tokenizer {settings.tokenizer} differs from it"
            )
        for key in ("column", "text_documents", "separator"):
            if getattr(self, key) != getattr(settings, key):
                raise DataError(f"the shards were made with data.{key}={getattr(self, key)}")
        if self.version > settings.version:
            raise DataError(
                f"this run needs shards that are made with data.version={settings.version}"
            )


def find_index(files: list[SourceFile]) -> Index | None:
    """Return the index if these files are a whole set of shards, or None if they are other data."""
    by_name = {file.name: file for file in files}
    if INDEX_FILE not in by_name:
        if shard := next((file for file in files if file.suffix == SUFFIX), None):
            raise DataError(
                f"{shard.path} is a token shard; let data.source be either the whole folder "
                "that `slotstack tokenize` wrote, or files without shards among them"
            )
        return None
    file = by_name.pop(INDEX_FILE)
    index = Index.model_validate_json(file.fs.cat_file(file.path))
    if index.format != FORMAT:
        raise DataError(f"{file.path} has format {index.format}; upgrade slotstack to read it")
    if missing := [name for name in index.shard_names() if name not in by_name]:
        raise DataError(f"shard {missing[0]} is missing; run `slotstack tokenize` again to finish")
    if strangers := sorted(by_name.keys() - set(index.shard_names())):
        raise DataError(f"{strangers[0]} lies among the token shards and is not one of them")
    return index


def write(out: IO[bytes], chunks: Iterable[Documents]) -> None:
    with parquet.writer(out, _SCHEMA, "none") as writer:
        for documents, text_bytes in chunks:
            lengths = np.array([len(document) for document in documents], _LENGTH)
            tokens = b"".join(document.tobytes() for document in documents)
            sizes = None if text_bytes is None else np.array(text_bytes, _LENGTH).tobytes()
            writer.write_table(pa.table([[tokens], [lengths.tobytes()], [sizes]], schema=_SCHEMA))


def parts(file: SourceFile, settings: DataSettings, tokenizer: Tokenizer) -> Parts:
    footer = pq.read_metadata(file.open(settings.outage_minutes))

    def documents(chunk: int) -> Fetched:
        shard = parquet.reader(file.open(settings.outage_minutes), footer)
        row = shard.read_row_group(chunk, use_threads=False)
        tokens = np.frombuffer(row["tokens"][0].as_buffer(), tokenizer.dtype)
        ends = np.frombuffer(row["lengths"][0].as_buffer(), _LENGTH).cumsum().tolist()
        sizes = row["text_bytes"][0].as_py() if "text_bytes" in row.column_names else None
        return Fetched(
            [tokens[start:end] for start, end in zip([0, *ends], ends, strict=False)],
            None if sizes is None else np.frombuffer(sizes, _LENGTH).tolist(),
        )

    for chunk in range(footer.num_row_groups):
        yield footer.row_group(chunk).total_byte_size, partial(documents, chunk)
