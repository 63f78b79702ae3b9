"""Users' own corpora, as people save them."""

import bz2
import csv
import gzip
import io
import json
import lzma
import pickle
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import (
    batch_hashes,
    documents,
    invoke,
    open_corpus,
    sentences,
    tokenizer_json,
    write_jsonl,
)

from slotstack.data import cache
from slotstack.data.errors import DataError
from slotstack.data.formats import chunks, token_files
from slotstack.data.formats.text import MAX_DOCUMENT_CHARACTERS
from slotstack.data.settings import DataSettings
from slotstack.data.sources.listing import find_source
from slotstack.data.tokenizer import load_tokenizer

TEXTS = [*sentences(1200), 'a "quoted", two-line;\ntext\twith\u2028more', " padded ", "NA", "12"]


def jsonl(values=TEXTS, **options):
    return "".join(json.dumps({"text": text, "n": 1}, **options) + "\n" for text in values).encode()


def table(values=TEXTS, **options):
    out = io.StringIO()
    csv.writer(out, **{"lineterminator": "\n"} | options).writerows(
        [("n", "text"), *enumerate(values)]
    )
    return out.getvalue().encode()


def parquet(values, **options):
    out = io.BytesIO()
    pq.write_table(
        pa.table({"meta": [{"a": 1, "b": 2}] * len(values), "text": values}), out, **options
    )
    return out.getvalue()


def zstd(content):
    return pa.compress(content, "zstd", asbytes=True)


def long_zstd(content):
    """As `zstd --long=31` writes from a pipe: the frame asks for a window of 2 GiB."""
    frame = bytearray(compress_in_pieces(content))
    assert not frame[4] & 0x20  # so the window's size comes next
    frame[5] = (31 - 10) << 3
    return bytes(frame)


def compress_in_pieces(content):
    out = pa.BufferOutputStream()
    with pa.CompressedOutputStream(out, "zstd") as stream:
        stream.write(content)
    return out.getvalue().to_pybytes()


def arrow(new_writer):
    out, rows = io.BytesIO(), pa.table({"n": range(len(GAPPY)), "text": GAPPY})
    with new_writer(out, rows.schema) as writer:
        writer.write_table(rows, max_chunksize=700)
    return out.getvalue()


def windows(content):
    return b"\xef\xbb\xbf" + content.replace(b"\n", b"\r\n")


GAPPY = [each for text in TEXTS for each in (text, None, "", " \n")]
SAVED = {
    "a.jsonl": jsonl(ensure_ascii=False),
    "A.JSONL": windows(b"\n" + jsonl().replace(b"\n", b"\n \n")),
    "no-last-newline.ndjson": jsonl()[:-1],
    "gaps.jsonl": jsonl([float("nan"), *GAPPY]),
    "a.jsonl.gz": gzip.compress(jsonl()),
    "lines.json.GZ": gzip.compress(windows(jsonl())),
    "two-frames.jsonl.zst": zstd(jsonl()[:999]) + zstd(jsonl()[999:]),
    "long.jsonl.zst": long_zstd(jsonl()),
    "two-streams.jsonl.bz2": bz2.compress(jsonl()[:999]) + bz2.compress(jsonl()[999:], 1),
    "padded.jsonl.xz": lzma.compress(jsonl()[:999])
    + bytes(8)
    + lzma.compress(jsonl()[999:])
    + bytes(4),
    "a.jsonl.xz": lzma.compress(windows(jsonl())),
    "a.csv.lzma": lzma.compress(table(), lzma.FORMAT_ALONE),
    "a.jsonl.lz4": pa.compress(jsonl(), "lz4", asbytes=True),
    "stream.arrow": arrow(pa.ipc.new_stream),
    "file.feather": arrow(pa.ipc.new_file),
    "array.json": windows(json.dumps([{"text": text} for text in GAPPY], indent=2).encode()),
    "strings.json": b" " + json.dumps(TEXTS).encode(),
    "a.csv": table(),
    "excel.CSV": windows(table(GAPPY, delimiter=";") + b";\n\n"),
    "spaced.csv": table(quoting=csv.QUOTE_ALL).replace(b'","', b'", "'),
    "a.tsv": table(delimiter="\t", quoting=csv.QUOTE_ALL),
    "a [1].parquet": parquet(TEXTS, row_group_size=1000),
    "dictionary.PARQUET": parquet(pa.array(TEXTS).dictionary_encode(), row_group_size=1000),
}


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("name", SAVED)
def test_how_a_corpus_was_saved_changes_nothing(tmp_path, monkeypatch, name, is_large):
    expected = batch_hashes(write_jsonl(tmp_path / "clean.jsonl", TEXTS))
    if is_large:
        monkeypatch.setattr(chunks, "_IN_MEMORY_BYTES", 0)
        monkeypatch.setattr("slotstack.data.formats.parquet._MAX_ROW_GROUP_BYTES", 1000)
    (tmp_path / name).write_bytes(SAVED[name])
    assert documents(tmp_path / name) == TEXTS
    assert batch_hashes(tmp_path / name) == expected
    monkeypatch.setenv("SLOTSTACK_CACHE", str(tmp_path / "empty cache"))
    streamed = batch_hashes(tmp_path / name, stream="always")
    assert streamed == batch_hashes(tmp_path / "clean.jsonl", stream="always")


def test_null_and_empty_rows_of_parquet_are_passed_over(tmp_path):
    (tmp_path / "a.parquet").write_bytes(parquet(GAPPY, row_group_size=2))
    assert documents(tmp_path / "a.parquet") == TEXTS


def test_a_text_file_is_running_text_or_lines(tmp_path):
    lines = sentences(900)
    text = "\n\n".join(lines)
    (tmp_path / "a.txt").write_text(text)
    (tmp_path / "b.TXT").write_bytes(windows(f"\n{text}\n\n".encode()))
    passages = documents(tmp_path / "a.txt")
    assert len(passages) > 5
    assert "\n\n".join(passages) == text
    assert documents(tmp_path / "b.TXT") == passages
    assert documents(tmp_path / "b.TXT", text_documents="lines") == lines


def test_a_folder_a_glob_and_a_url_are_the_same_source(tmp_path, s3, hub):
    import fsspec

    (tmp_path / "deep").mkdir()
    (tmp_path / ".cache").mkdir()
    write_jsonl(tmp_path / "a.jsonl", TEXTS[:600])
    (tmp_path / "deep/b.jsonl").symlink_to(write_jsonl(tmp_path / ".cache/b.jsonl", TEXTS[600:]))
    for name in ("README.md", "._a.jsonl", "picture.png"):
        (tmp_path / name).write_bytes(b"not data")
    assert documents(tmp_path) == documents(tmp_path / "**/[ab].jsonl") == TEXTS
    bucket = s3.new_bucket()
    for name in ("a.jsonl", "deep/b.jsonl"):
        fsspec.filesystem("s3").pipe(f"{bucket}/{name}", (tmp_path / name).read_bytes())
    assert documents(bucket) == TEXTS
    assert not find_source(bucket).record.changes_since(find_source(str(tmp_path)).record)
    hub.publish("some/site", {"a.csv": table()})
    assert documents(f"{hub.url}/some/site/resolve/main/a.csv") == TEXTS


BROKEN = {
    "a.jsonl": (b'{"body": "x", "url": "y"}', "line 1: there is no column 'text'.*'body', 'url'"),
    "a.csv": (b"body;url\nx;y", "no column 'text'.*'body', 'url'"),
    "a.parquet": (parquet(["x"]).replace(b"text", b"body"), "no column 'text'.*'meta', 'body'"),
    "cut.jsonl": (b'\n{"text": "x"}\n\n{"text": "y', "line 4 is not one whole JSON value"),
    "number.jsonl": (b'{"text": 5}', "line 1: 'text' holds int"),
    "list.parquet": (parquet([["x"]]), "'text' holds list"),
    "deep.jsonl": (b'{"text": ' + b"[" * 100_000, "line 1.*recursion"),
    "latin.txt": ("ok\ncafé".encode("latin-1"), "line 2 is not UTF-8"),
    "wide.csv": ("text\nx".encode("utf-16"), "line 1 is not UTF-8"),
    "bare.txt": ("text\nx".encode("utf-16-le"), "line 1 has a NUL"),
    "cut.json": (b'[{"text": "x"}, {"text": ', "breaks at item 2"),
    "comma.json": (b'["x", "y",]', "breaks at item 3"),
    "deep.json": (b"[" * 1_000_000, "item 1 is nested over 200"),
    "commas.csv": (b"text\nx\nhello, world", "line 3 has 2 fields and the header has 1"),
    "quote.csv": (b'text\n"x\ny', "line 3: unexpected end of data"),
    "cut.jsonl.gz": (gzip.compress(jsonl())[:-200], "ended before"),
    "cut.jsonl.zst": (zstd(jsonl())[:-200], "ended before"),
    "cut.jsonl.xz": (lzma.compress(jsonl())[:-200], "ended before"),
    "second.jsonl.xz": (lzma.compress(jsonl()) + b"?" + lzma.compress(jsonl())[1:], "format"),
    "second.jsonl.bz2": (bz2.compress(jsonl()) + b"?" + bz2.compress(jsonl())[1:], "bz2"),
    "second.jsonl.gz": (gzip.compress(jsonl()) + b"?" + gzip.compress(jsonl())[1:], "gzip"),
    "second.jsonl.zst": (zstd(jsonl()) + b"?" + zstd(jsonl())[1:], "frame"),
    "cut.parquet": (parquet(TEXTS)[:-9], "magic bytes"),
    "weights.bin": (b"\7" * 2000, "it has token 1799, which data.tokenizer does not"),
    "a.docx": (b"PK", "not one of these kinds"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_named_with_its_fault(tmp_path, name):
    content, fault = BROKEN[name]
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=f"{name}.*{fault}"):
        documents(tmp_path / name)


def test_a_missing_source_is_named(tmp_path):
    for source, fault in [("a.jsonl", "does not exist"), ("*.jsonl", "no files"), ("", "no files")]:
        with pytest.raises(DataError, match=f"{tmp_path}.*{fault}"):
            find_source(str(tmp_path / source))


def test_a_document_may_be_long_but_not_without_limit(tmp_path):
    longest = "x" * MAX_DOCUMENT_CHARACTERS
    assert documents(write_jsonl(tmp_path / "a.jsonl", [longest])) == [longest[: 2**21]] * 8
    opened = open_corpus(write_jsonl(tmp_path / "c.jsonl", [longest[: 2**21] + "\n"]))
    assert len(next(opened.stream(opened.source.files[0])).documents()) == 1
    assert len(list(opened.stream(opened.source.files[0]))) == 1  # no chunk of white space
    assert documents(tmp_path / "a.jsonl", version=1) == [longest]
    with pytest.raises(DataError, match="line 2: a document is over 16,777,216 characters"):
        documents(write_jsonl(tmp_path / "b.jsonl", ["x", longest + "x"]))


@pytest.mark.parametrize("where", ["disk", "s3"])
def test_shards_in_a_folder_with_brackets_are_not_overwritten(tmp_path, s3, where):
    out = f"{s3.new_bucket() if where == 's3' else tmp_path}/tokens[1]"
    first, second = (write_jsonl(tmp_path / f"{n}.jsonl", TEXTS[n:]) for n in (0, 1))
    invoke("tokenize", "tiny", f"data.source={first}", "--out", out)
    with pytest.raises(DataError, match="shards of other data"):
        invoke("tokenize", "tiny", f"data.source={second}", "--out", out)
    assert batch_hashes(out) == batch_hashes(first)


def test_the_cache_follows_a_changed_file_and_stays_bounded(tmp_path, monkeypatch):
    monkeypatch.setenv("SLOTSTACK_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(chunks, "_IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(cache, "LIMIT_BYTES", 1)
    first = open_corpus(write_jsonl(tmp_path / "a.jsonl", ["old"]))
    (chunk,) = first.chunks(first.source.files[0])
    assert documents(write_jsonl(tmp_path / "a.jsonl", ["new"])) == ["new"]
    assert len(list((tmp_path / "cache/pieces").iterdir())) == 1
    assert chunk.documents()[0].tolist() == list(b"old")  # evicted, and still open


@pytest.fixture
def tokenizer_file(tmp_path_factory):
    (path := tmp_path_factory.mktemp("tokenizer") / "tokenizer.json").write_bytes(tokenizer_json())
    return path


def test_a_tokenizer_neither_truncates_nor_reads_special_names(tokenizer_file):
    tokenizer = load_tokenizer(DataSettings("-", tokenizer=str(tokenizer_file.parent)))
    assert (tokenizer.end_of_text, tokenizer.text_vocab_size, tokenizer.vocab_size) == (
        260,
        261,
        320,
    )
    for each in (tokenizer, pickle.loads(pickle.dumps(tokenizer))):
        plain, special = each.encode(["the the!", "<|endoftext|>"])
        assert plain.tolist() == [257, 258, 0]
        assert special.tolist() == [ord(letter) - 33 for letter in "<|endoftext|>"]


def test_token_shards_give_the_same_batches(tmp_path, tokenizer_file):
    (text := tmp_path / "text").mkdir()
    for number in range(18):
        write_jsonl(text / f"{number}.jsonl", TEXTS[number::17] if number < 17 else [])
    (text / "z.parquet").write_bytes(parquet([None, None, *sentences(90, 1)], row_group_size=2))
    shards, tokenizer = tmp_path / "shards", str(tokenizer_file)
    tokenize = [
        "tokenize",
        "tiny",
        f"data.source={text}",
        f"data.tokenizer={tokenizer}",
        "--out",
        shards,
    ]
    assert "wrote 19 of 19" in invoke(*tokenize)

    (shards / "00000003.tokens").unlink()
    with pytest.raises(DataError, match="`slotstack tokenize` again"):
        find_source(str(shards))
    assert "wrote 1 of 19" in invoke(*tokenize)
    for seed in (0, 1):
        settings = {"steps": 300, "seed": seed, "tokenizer": tokenizer}
        assert batch_hashes(shards, **settings) == batch_hashes(text, **settings)
    assert not find_source(str(shards)).record.changes_since(find_source(str(text)).record)

    with pytest.raises(DataError, match="made with tokenizer"):
        open_corpus(shards)
    with pytest.raises(DataError, match="shards of other data"):
        invoke(*tokenize, "data.tokenizer=bytes")
    content = bytearray((shards / "00000003.tokens").read_bytes())
    content[200] ^= 1
    (shards / "00000003.tokens").write_bytes(content)
    with pytest.raises(DataError, match=r"00000003\.tokens.*(?i:crc|checksum)"):
        batch_hashes(shards, steps=10_000, tokenizer=tokenizer)


@pytest.mark.parametrize(
    ("magic", "version", "dtype"), [(20240520, 1, "<u2"), (20240801, 7, "<u4")]
)
def test_llm_c_token_files(tmp_path, monkeypatch, magic, version, dtype):
    monkeypatch.setattr(token_files, "_CHUNK_TOKENS", 500)
    monkeypatch.setattr(token_files, "_READ_ON_TOKENS", 20)
    expected = ["the end of one", *TEXTS[:50], "long " * 400, *TEXTS[50:99]]
    tokens = [token for text in expected for token in (256, *text.encode())][1:]
    header = np.array([magic, version, len(tokens)] + [0] * 253, "<i4").tobytes()
    (path := tmp_path / "fineweb_train_000001.bin").write_bytes(
        header + np.array(tokens, dtype).tobytes()
    )
    assert documents(path) == expected
    path.write_bytes(header + np.array([50_256, *tokens[1:]], dtype).tobytes())
    with pytest.raises(DataError, match="token 50256"):
        documents(path)
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(DataError, match="promises"):
        documents(path)


def test_a_record_names_what_changed_and_lets_files_move(tmp_path):
    (old := tmp_path / "old").mkdir()
    for name in "abc":
        write_jsonl(old / f"{name}.jsonl", [name, *sentences(3000)])
    before = find_source(str(old)).record
    new = shutil.copytree(old, tmp_path / "new")
    assert find_source(str(new)).record.changes_since(before) == []
    (new / "a.jsonl").write_bytes((old / "a.jsonl").read_bytes().replace(b'"1500 ', b'"1501 '))
    (new / "b.jsonl").rename(new / "d.jsonl")
    changes = find_source(str(new)).record.changes_since(before)
    assert changes == ["b.jsonl is gone", "d.jsonl is new", "a.jsonl has changed"]
