"""The table here says how each kind of file is read. A new format is a module and a line in it."""

from . import arrow, csv, json, parquet, shards, text, token_files
from .chunks import Format, parquet_parts, text_format

FORMATS = {
    **dict.fromkeys([".parquet", ".pq"], Format(parquet_parts, parquet.scan, needs_seeking=True)),
    **dict.fromkeys([".arrow", ".feather"], Format(scan=arrow.scan, needs_seeking=True)),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], text_format(json.records)),
    **dict.fromkeys([".csv", ".tsv"], text_format(csv.records)),
    **dict.fromkeys([".txt", ".text", ".raw", ".md", ".rst", ".py"], text_format(text.records)),
    ".bin": Format(token_files.parts, needs_seeking=True),
    shards.SUFFIX: Format(shards.parts, needs_seeking=True),
}
