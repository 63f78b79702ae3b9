"""The order of the data: what is trained on, what is held out, and what a cursor resumes."""

import tempfile
from collections import Counter
from itertools import islice, pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from helpers import batch_hashes, open_corpus, sentences, write_jsonl
from hypothesis import given
from hypothesis import strategies as st

from slotstack.data.errors import DataError
from slotstack.data.order.held_out import corpus_statistics, hold_out
from slotstack.data.order.stream import Order, training_batches
from slotstack.data.seeding import SeededGenerator
from slotstack.trainer.step import Split

END = 256


def until_the_end(corpus, order):
    batches = training_batches(corpus, hold_out(corpus), order)
    with pytest.raises(DataError, match="the data ran out"):
        yield from batches


def documents_in(tokens):
    """The whole documents, and the cut-off start of the last."""
    ends = np.flatnonzero(tokens == END)
    assert ends[0] == 0
    *whole, last = (bytes(part[1:].tolist()) for part in np.split(tokens, ends[1:]))
    return whole, last


def stream_of(batches):
    inputs = np.concatenate([batch.inputs for batch in batches]).ravel()
    targets = np.concatenate([batch.targets for batch in batches]).ravel()
    assert np.array_equal(inputs[1:], targets[:-1])
    return np.append(inputs, targets[-1])


def lay_out(folder, texts, files, row_group):
    for number in range(files):
        some = texts[number::files]
        if number % 3 == 2:
            write_jsonl(folder / f"{number}.jsonl", some)
        else:
            table = pa.table({"text": pa.array(some, pa.string())})
            pq.write_table(table, folder / f"{number}.parquet", row_group_size=row_group)


@pytest.mark.slow
@given(
    files=st.sampled_from([1, 2, 17, 40]),
    row_group=st.sampled_from([1, 3, 50]),
    rows=st.integers(1, 7),
    context=st.sampled_from([16, 61]),
    seed=st.integers(0, 9),
    launches=st.lists(st.tuples(st.integers(1, 25), st.integers(1, 3)), max_size=4),
    stream=st.sampled_from(["always", "never"]),
)
def test_a_pass_has_each_training_document_once(
    files, row_group, rows, context, seed, launches, stream
):
    texts = sentences(120)
    with tempfile.TemporaryDirectory() as folder:
        lay_out(Path(folder), texts, files, row_group)
        order, batches = Order(seed, rows), []
        for steps, ranks in [*launches, (None, 2)]:
            corpus = open_corpus(folder, context=context, probe_rate=0, stream=stream)
            for batch in islice(until_the_end(corpus, order), steps):
                batches.append(batch)
                order = Order(seed, rows, batch.cursor_after, batch.step + 1)
                whole = torch.from_numpy(batch.targets)
                shares = [
                    Split.even(r, ranks, rows, 2).micro_batches(whole, whole) for r in range(ranks)
                ]
                taken = [row for share in shares for _, some in share for row in some.tolist()]
                assert sorted(row for row in taken if row[0] >= 0) == sorted(whole.tolist())
        unbroken = list(until_the_end(corpus, Order(seed, rows)))
        validation = hold_out(corpus)
        budget = corpus_statistics(corpus, validation)

    assert [each.batch_hash for each in batches] == [each.batch_hash for each in unbroken]
    tokens = stream_of(batches)
    trained, cut_off = documents_in(tokens)
    everything = {text.encode() for text in texts}
    held = {bytes(document.tolist()) for document in validation.documents.split()}
    assert set(documents_in(stream_of([validation.text]))[0]) <= held
    assert max(Counter(trained).values()) == 1
    assert set(trained) <= everything - held
    unused = sum(len(text) + 1 for text in everything - held - set(trained)) - len(cut_off) - 1
    assert 0 <= unused < rows * context
    assert (budget.is_exact, budget.training_tokens) == (True, len(tokens) + unused)


@given(at=st.integers(0, 60), rows=st.integers(1, 4), mix_steps=st.sampled_from([1, 5]))
def test_each_row_knows_the_documents_that_it_came_from(at, rows, mix_steps):
    texts = sentences(400)
    with tempfile.TemporaryDirectory() as folder:
        pq.write_table(pa.table({"text": texts}), f"{folder}/a.parquet", row_group_size=3)
        corpus = open_corpus(folder, probe_rate=0, context=100, mix_steps=mix_steps)
        before = list(islice(until_the_end(corpus, Order(0, rows)), at + 2))
        resumed = next(until_the_end(corpus, Order(0, rows, before[at].cursor_after, at + 2)))
    assert resumed.batch_hash == before[-1].batch_hash
    assert resumed.origins.tolist() == before[-1].origins.tolist()
    for batch in before:
        for row, (inputs, targets) in enumerate(zip(batch.inputs, batch.targets, strict=True)):
            window = np.append(inputs, targets[-1])
            parts = np.split(window, np.flatnonzero(window[1:] == END) + 1)
            for part, (file, chunk, document) in zip(parts, batch.origins_of(row), strict=True):
                assert file == "a.parquet"
                assert bytes(part[part != END].tolist()) in texts[3 * chunk + document].encode()


def test_mixing_steps_deals_the_same_sequences_in_another_order(corpus):
    def rows(mix_steps):
        opened = open_corpus(corpus, probe_rate=0, mix_steps=mix_steps)
        batches = islice(until_the_end(opened, Order(0, 3)), 8)
        return [row for each in batches for row in each.targets.tolist()]

    mixed, plain = rows(4), rows(1)
    for group in (slice(0, 12), slice(12, 24)):
        assert mixed[group] != plain[group] and sorted(mixed[group]) == sorted(plain[group])


def test_a_second_pass_comes_only_when_asked_for_and_in_a_new_order(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", sentences(200))
    once, twice = (
        list(until_the_end(open_corpus(source, passes=passes, probe_rate=0), Order(0, 1)))
        for passes in (1, 2)
    )
    assert len(twice) in (2 * len(once), 2 * len(once) + 1)
    trained, _ = documents_in(stream_of(twice))
    size = len(set(trained))
    assert len(set(trained[:size])) == size
    assert not set(pairwise(trained[:20])) & set(pairwise(trained[size : size + 20]))
    for at in (len(once) - 1, len(once), len(once) + 5):
        order = Order(0, 1, twice[at].cursor_after, at + 2)
        resumed = until_the_end(open_corpus(source, passes=2, probe_rate=0), order)
        assert [each.batch_hash for each in resumed] == [
            each.batch_hash for each in twice[at + 1 :]
        ]


def test_a_copy_of_a_validation_document_is_not_trained_on(tmp_path):
    corpus = open_corpus(write_jsonl(tmp_path / "a.jsonl", sentences(60) * 3), probe_rate=0)
    held, _ = documents_in(stream_of([hold_out(corpus).text]))
    trained, _ = documents_in(stream_of(list(until_the_end(corpus, Order(0, 1)))))
    assert held and trained and not set(held) & set(trained)


def test_the_seed_changes_the_order(corpus):
    assert not set(batch_hashes(corpus, seed=0)) & set(batch_hashes(corpus, seed=1))


def test_the_order_is_the_one_that_stored_cursors_point_into(tmp_path):
    lay_out(tmp_path, sentences(3000), files=20, row_group=10)
    assert SeededGenerator(1, 0).permutation(6) == [4, 2, 5, 1, 0, 3]
    assert batch_hashes(tmp_path, steps=900, rows=8, version=1)[::299] == [
        "461a19fde951b521",
        "8c1306ec570529dd",
        "4801f5fe4e7f12f7",
        "d0d7ebaaccace7ea",
    ]


def test_the_prior_is_the_add_one_frequency_of_training_text(tmp_path):
    corpus = open_corpus(
        write_jsonl(tmp_path / "a.jsonl", ["ab", "cd"]), context=1, validation_tokens=1
    )
    validation = hold_out(corpus)
    trained = b"cd" if validation.text.targets[0, 0] == ord("a") else b"ab"
    expected = np.ones(320)
    expected[[*trained, END]] += 1
    np.testing.assert_allclose(
        np.exp(corpus_statistics(corpus, validation).log_frequencies), expected / 323
    )


def test_a_large_sources_tokens_are_estimated_from_a_sample(tmp_path, monkeypatch):
    monkeypatch.setattr("slotstack.data.order.held_out._PRIOR_TOKENS", 50_000)
    texts = sentences(20_000)
    table = pa.table({"text": texts})
    for number in range(20):
        pq.write_table(
            table.slice(1000 * number, 1000), tmp_path / f"{number}.parquet", row_group_size=100
        )
    corpus = open_corpus(tmp_path)
    found = corpus_statistics(corpus, hold_out(corpus))
    assert not found.is_exact
    assert found.training_tokens == pytest.approx(sum(len(t.encode()) + 1 for t in texts), rel=0.02)


def test_a_source_too_small_to_hold_out_from_is_refused(tmp_path):
    with pytest.raises(DataError, match="6 tokens in all"):
        hold_out(open_corpus(write_jsonl(tmp_path / "a.jsonl", ["hello"])))
