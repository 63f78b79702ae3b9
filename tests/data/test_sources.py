"""Folders, separators and token files as other tools leave them."""

import gzip
import json
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import batch_hashes, documents, invoke, open_corpus, sentences, write_jsonl
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import feather
from tokenizers_to_try import tokenizer_name

from slotstack.data.errors import DataError
from slotstack.data.formats import token_files
from slotstack.data.order.held_out import corpus_statistics, hold_out
from slotstack.data.sources import folders
from slotstack.data.sources.listing import find_source

TEXTS = sentences(300)


def lay_out(folder, sizes):
    for name, size in sizes.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(b"x" * size)


def names(source):
    return sorted(file.path.rpartition("/")[2] for file in find_source(str(source)).files)


@pytest.mark.parametrize(
    ("read", "others"),
    [
        (["wiki.train.tokens"], ["wiki.valid.tokens", "wiki.test.tokens"]),
        (["wiki.train.raw"], ["wiki.valid.raw", "wiki.test.raw"]),
        (["data/train-00000-of-00001.parquet"], ["data/validation-00000-of-00001.parquet"]),
        (["fineweb_train_000001.bin"], ["fineweb_val_000000.bin"]),
        (["train.bin"], ["val.bin", "input.txt", "prepare.py"]),
        (["Training/a.txt", "Training/b.txt"], ["dev/c.txt", "Training/valid.txt"]),
        (["a.txt", "b.txt", "latest.txt"], ["test.txt"]),
        (["_posts/a.md", "b.md"], ["README.md", "fetch.py", "logo.png", ".git/c.md"]),
        (["a.jsonl", "b.jsonl"], ["state.json", "NOTES.md", "_temporary/c.jsonl"]),
        (["a.py", "b.py"], []),
        (["a.bin"], ["a.idx"]),
    ],
)
def test_a_folder_gives_its_training_files(tmp_path, read, others):
    lay_out(tmp_path, dict.fromkeys([*read, *others], 10))
    assert names(tmp_path) == sorted(name.rpartition("/")[2] for name in read)


def test_a_glob_takes_just_what_it_matches(tmp_path):
    lay_out(tmp_path, {"train.txt": 1, "test.txt": 1, "README.txt": 1, "a.png": 999})
    assert names(tmp_path / "*.txt") == ["README.txt", "test.txt", "train.txt"]


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"a.txt": 10, "b.docx": 11}, r"unknown formats, such as b\.docx"),
        ({"train-journey.md": 10, "b.md": 11}, r"no split, such as b\.md"),
        ({"The Night Train.txt": 10, "The Turing Test.txt": 1, "b.txt": 11}, "no split"),
        ({"valid.txt": 10, "test.txt": 11}, "other splits"),
    ],
)
def test_a_folder_that_would_be_mostly_left_out_is_refused(tmp_path, sizes, message):
    lay_out(tmp_path, sizes)
    with pytest.raises(DataError, match=f"{message}.*A glob"):
        find_source(str(tmp_path))


def test_what_is_left_out_is_said_with_its_size(tmp_path):
    lay_out(tmp_path, {"train.txt": 5000, "val.txt": 2000, "test.txt": 1000, "a.pdf": 300})
    assert find_source(str(tmp_path)).summary() == (
        "reading 1 file (5.00kB); leaving out 1 file of unknown formats (300B), "
        "2 files of other splits (3.00kB)"
    )


@pytest.mark.slow
@given(
    st.lists(
        st.tuples(
            st.sampled_from(["", "x", "x_", "1", "x/"]),
            st.sampled_from(["train", "training", "dev", "val", "eval"]),
            st.sampled_from(["", "x", "-0", "/x", "_1/x"]),
        ),
        min_size=1,
        max_size=4,
    )
)
def test_nothing_that_datasets_takes_for_another_split_is_trained_on(tmp_path_factory, parts):
    from datasets.data_files import DataFilesDict, get_data_patterns

    folder, paths = tmp_path_factory.mktemp("d"), {"".join(each) + ".txt" for each in parts}
    lay_out(folder, dict.fromkeys(paths, 1))
    splits = DataFilesDict.from_patterns(get_data_patterns(str(folder)), str(folder))
    theirs = {
        split: {path.removeprefix(f"{folder}/") for path in files}
        for split, files in splits.items()
    }
    ours = paths - folders.outside_training_split(paths).keys()
    assert not any(ours & files for split, files in theirs.items() if split != "train")
    assert ours <= theirs.get("train", paths)


@pytest.mark.slow
def test_what_datasets_saves_and_what_a_card_names(tmp_path):
    import datasets

    splits = {"train": TEXTS, "test": sentences(400, 1)}
    saved = datasets.DatasetDict(
        {k: datasets.Dataset.from_dict({"text": v}) for k, v in splits.items()}
    )
    saved.save_to_disk(tmp_path / "saved", num_shards={"train": 2, "test": 1})
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"text": "cached"})
    assert documents(tmp_path / "saved") == TEXTS

    (card := tmp_path / "card").mkdir()
    write_jsonl(card / "one.jsonl", TEXTS)
    write_jsonl(card / "two.jsonl", splits["test"])
    files = "[{split: train, path: one.jsonl}, {split: test, path: two.jsonl}]"
    (card / "README.md").write_text(
        f"---\nconfigs:\n- config_name: default\n  data_files: {files}\n---\n"
    )
    assert documents(card) == TEXTS


@pytest.mark.parametrize(
    ("line", "settings"),
    [("</s>", {}), (" <|endoftext|>\r", {}), ("=====", {"separator": "====="})],
)
def test_separator_lines_end_documents(tmp_path, line, settings):
    stories = ["one\n\ntwo <|endoftext|> three", "long\n" * 4000 + "end", "last"]
    (path := tmp_path / "a.txt.gz").write_bytes(gzip.compress(f"\n{line}\n".join(stories).encode()))
    assert documents(path, **settings) == stories
    assert line.strip() not in documents(path, text_documents="lines", **settings)


@given(st.lists(st.text('a \\"u🙂\ud83d\udc00', max_size=9), max_size=4), st.integers(0, 13))
def test_half_an_emoji_reads_alike_in_both_forms_of_json(tmp_path_factory, texts, shift):
    folder = tmp_path_factory.mktemp("json")
    texts = ["x" * (2**16 - 12 - shift) + "🙂\ud83d🙂", *(f"a{text}" for text in texts)]
    (folder / "a.json").write_text(json.dumps(texts))
    expected = [t.encode("utf-16", "surrogatepass").decode("utf-16", "replace") for t in texts]
    assert (
        documents(folder / "a.json")
        == documents(write_jsonl(folder / "b.jsonl", texts))
        == expected
    )


def ids_of(texts, before=(256,), after=()):
    return [[*before, *text.encode(), *after] for text in texts]


@pytest.mark.parametrize("dtype", ["<u2", "<u4", "<i8"])
def test_bare_token_files_of_any_width(tmp_path, dtype):
    np.concatenate(ids_of(TEXTS, (), [256])).astype(dtype).tofile(path := tmp_path / "train.bin")
    assert documents(path) == TEXTS


def test_a_token_file_with_no_end_of_text_is_running_text(tmp_path):
    text = " ".join(TEXTS).encode("ascii", "ignore").decode()
    np.frombuffer(text.encode(), np.uint8).astype("<u2").tofile(path := tmp_path / "train.bin")
    assert len(found := documents(path)) > 5 and "".join(found) == text


def test_a_guessed_separator_or_tokenizer_is_checked(tmp_path):
    llama = tokenizer_name("byte fallback", tmp_path)
    np.array([[1, 280, 281, 282]] * 500, "<u2").tofile(path := tmp_path / "train.bin")
    with pytest.raises(DataError, match=r"separated by <s>, and not by </s>.*data\.end_of_text"):
        documents(path, tokenizer=llama)
    corpus = open_corpus(path, tokenizer=llama, end_of_text="<s>")
    assert len(corpus.chunks(corpus.source.files[0])[0].documents()) == 500
    np.array([[7, 8, 9]] * 500, "<u2").tofile(path)
    with pytest.raises(DataError, match=r"only up to 9.*data\.tokenizer"):
        documents(path)


@pytest.mark.parametrize(("code", "dtype", "end"), [(8, "<u2", [256]), (4, "<i4", [])])
def test_megatron_files(tmp_path, monkeypatch, code, dtype, end):
    monkeypatch.setattr(token_files, "_CHUNK_TOKENS", 700)
    sequences = [part for each in ids_of(TEXTS, (), end) for part in (each[:4], each[4:])]
    lengths = np.array([*map(len, sequences)], "<i4")
    places = (np.cumsum(lengths) - lengths) * np.dtype(dtype).itemsize
    firsts = np.arange(0, len(sequences) + 1, 2)
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), len(firsts))
    arrays = lengths, places.astype("<i8"), firsts.astype("<i8")
    (tmp_path / "a_text_document.idx").write_bytes(
        header + b"".join(each.tobytes() for each in arrays)
    )
    np.concatenate(sequences).astype(dtype).tofile(path := tmp_path / "a_text_document.bin")
    for source in (tmp_path, path, path.with_suffix(""), tmp_path / "a*"):
        assert documents(source) == TEXTS
    before, index = find_source(str(path)).record, path.with_suffix(".idx")
    index.write_bytes(index.read_bytes()[:-16] + struct.pack("<2q", *firsts[-2:] - [1, 0]))
    assert find_source(str(path)).record.changes_since(before)
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(DataError, match="not of the size"):
        documents(path)


@pytest.mark.parametrize("name", ["a.feather", "a.parquet", "a.jsonl"])
def test_the_size_of_a_streamed_source_is_estimated(tmp_path, monkeypatch, name):
    monkeypatch.setattr("slotstack.data.order.held_out._PRIOR_TOKENS", 1000)
    monkeypatch.setattr("slotstack.data.order.sampling._CHUNKS", 4)
    monkeypatch.setattr("slotstack.data.formats.parquet._MAX_ROW_GROUP_BYTES", 1000)
    rows = pa.table({"text": (texts := sentences(20_000))})
    writers = {"a.feather": feather.write_feather, "a.parquet": pq.write_table}
    writers.get(name, lambda _, path: write_jsonl(path, texts))(rows, tmp_path / name)
    corpus = open_corpus(tmp_path / name, stream="always")
    found = corpus_statistics(corpus, hold_out(corpus))
    assert not found.is_exact
    assert found.training_tokens == pytest.approx(sum(len(t.encode()) + 1 for t in texts), rel=0.05)


def test_a_stream_gives_a_batch_before_any_file_is_fetched_whole(hub, tmp_path, monkeypatch):
    monkeypatch.setattr("slotstack.data.order.corpus._MOST_INDEXED_REMOTELY", 10**5)
    monkeypatch.setattr("slotstack.data.order.held_out._PRIOR_TOKENS", 1000)
    monkeypatch.setattr("slotstack.data.formats.chunks._CHUNK_DOCUMENTS", 5)
    monkeypatch.setattr("slotstack.data.formats.chunks._STREAM_BYTES", 2**13)
    monkeypatch.setattr("slotstack.data.sources.record._END_BYTES", 10)
    files = {
        f"{n}.jsonl": write_jsonl(tmp_path / f"{n}.jsonl", sentences(4000, n)).read_bytes()
        for n in range(4)
    }
    hub.publish("lab/streamed", files)
    source = "hf://datasets/lab/streamed/*.jsonl"
    first = batch_hashes(source, steps=1)
    assert hub.bytes_served() < 0.1 * sum(map(len, files.values()))
    invoke("tokenize", "tiny", f"data.source={tmp_path}/*.jsonl", "--out", tmp_path / "shards")
    later = batch_hashes(source, steps=400)  # by now from the index, which is made meanwhile
    assert later == batch_hashes(tmp_path / "shards", steps=400, stream="always")
    assert later[:1] == first != batch_hashes(source, steps=1, stream="never")
