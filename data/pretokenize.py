"""`slotstack tokenize` writes a source as token shards."""

from collections.abc import Iterator

import fsspec
from tqdm import tqdm

from .errors import DataError
from .formats import shards
from .formats.chunks import Chunk, Documents
from .network import cancelling_pool
from .order.corpus import Corpus
from .sources.files import SourceFile

_CHUNKS_AT_ONCE = 8


def write_shards(corpus: Corpus, url: str) -> int:
    """Write the shards that the folder lacks, and return how many that was."""
    settings, files = corpus.settings, corpus.source.files
    index = shards.Index(
        source=corpus.source.record.model_dump(
            exclude={"name": True, "shard_version": True, "files": {"__all__": {"version"}}}
        ),
        column=settings.column,
        text_documents=settings.text_documents,
        tokenizer=settings.tokenizer,
        tokenizer_fingerprint=corpus.tokenizer.fingerprint,
        separator=settings.separator,
        version=settings.version,
    )
    fs, folder = fsspec.url_to_fs(url)
    listed = fs.ls(folder, detail=False) if fs.exists(folder) else []
    present = {name for path in listed if (name := path.rstrip("/").rpartition("/")[2])[0] != "."}
    index_path, draft = f"{folder}/{shards.INDEX_FILE}", f"{folder}/.draft"
    if not present:
        fs.makedirs(folder, exist_ok=True)
        fs.pipe_file(index_path, index.model_dump_json(indent=1).encode())
    elif shards.INDEX_FILE not in present:
        raise DataError(f"{url} holds other files; token shards need a folder of their own")
    elif (stored := shards.Index.model_validate_json(fs.cat_file(index_path))) != index:
        if stored == index.model_copy(update={"version": stored.version}):
            raise DataError(
                f"{url} was begun with data.version={stored.version}; set that to finish"
            )
        raise DataError(f"{url} holds the shards of other data, or of another tokenizer")

    todo = [pair for pair in zip(index.shard_names(), files, strict=True) if pair[0] not in present]
    total = sum(file.size for file in files)
    done = total - sum(file.size for _, file in todo)
    bar = tqdm(total=total, initial=done, unit="B", unit_scale=True, disable=None)

    def tokenized(file: SourceFile) -> Iterator[Documents]:
        chunks = corpus.chunks(file)
        for start in range(0, len(chunks), _CHUNKS_AT_ONCE):
            some = chunks[start : start + _CHUNKS_AT_ONCE]
            yield from pool.map(Chunk.read, some)
            bar.update(int(sum(chunk.stored_bytes for chunk in some)))

    with bar, cancelling_pool(_CHUNKS_AT_ONCE // 2) as pool:
        for name, file in todo:
            with fs.open(draft, "wb") as out:
                shards.write(out, tokenized(file))
            if fs.async_impl:  # an object store's `mv` takes brackets in a name for a pattern
                fs.cp_file(draft, f"{folder}/{name}")
                fs.rm_file(draft)
            else:
                fs.mv(draft, f"{folder}/{name}")
    return len(todo)
