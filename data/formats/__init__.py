"""The table here says how each kind of file is read. A new format is a module and a line in it."""

from ..settings import DataSettings
from ..sources.files import SourceFile
from ..tokenizer import Tokenizer
from . import csv, json, llmc, shards, text
from .chunks import Chunk, Format, parquet_parts, text_format

_PARQUET = Format(parquet_parts, needs_seeking=True)

FORMATS = {
    **dict.fromkeys([".parquet", ".pq"], _PARQUET),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], text_format(json.records)),
    **dict.fromkeys([".csv", ".tsv"], text_format(csv.records)),
    **dict.fromkeys([".txt", ".text", ".md", ".rst", ".py"], text_format(text.records)),
    ".bin": Format(llmc.parts, needs_seeking=True),
    shards.SUFFIX: Format(shards.parts, needs_seeking=True),
}


def cut(file: SourceFile, settings: DataSettings, tokenizer: Tokenizer) -> list[Chunk]:
    """Cut a file into chunks, in the way of its format."""
    return FORMATS[file.suffix].cut(file, settings, tokenizer)
