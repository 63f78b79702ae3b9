"""A run keeps its validation text, and never trains on changed data in silence."""

import json
import shlex
import shutil
from collections import Counter
from pathlib import Path

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import (
    assert_same_run,
    column,
    documents,
    invoke,
    metrics,
    open_corpus,
    sentences,
    train,
    train_here,
    write_jsonl,
)

from slotstack.data.errors import DataError
from slotstack.data.order.held_out import draw_validation_set
from slotstack.data.sources.listing import find_source
from slotstack.trainer.errors import JobError
from slotstack.trainer.run.folder import RunFolder

RELEASED = Path(__file__).parents[2] / "format_1/mixed"


def loss_of(run):
    return json.loads(invoke("eval", run, "--json"))["loss"]


def test_validation_comes_from_every_topic_in_proportion(tmp_path):
    for topic in range(40):
        texts = [f"{topic} {text}" for text in sentences(100 if topic else 2000, topic)]
        pq.write_table(pa.table({"text": texts}), tmp_path / f"{topic}.parquet", row_group_size=10)
    held = draw_validation_set(open_corpus(tmp_path, validation_tokens=100_000)).split()
    topics = Counter(int(bytes(each.tolist()).split()[0]) for each in held)
    assert len(topics) == 40 and max(topics[each] for each in range(1, 40)) < 50
    assert topics[0] / topics.total() == pytest.approx(2000 / 5900, abs=0.05)


def test_the_validation_source_is_read_only_once(tmp_path, corpus):
    apart = f"data.validation_source={write_jsonl(tmp_path / 'held.jsonl', sentences(40, 1))}"
    train(tmp_path / "whole", corpus, apart)
    train(tmp_path / "run", corpus, apart, "run.stop_at_step=7")
    (tmp_path / "held.jsonl").unlink()
    train_here(tmp_path / "run")
    assert_same_run(tmp_path / "run", tmp_path / "whole")
    assert loss_of(tmp_path / "run") == pytest.approx(
        metrics(tmp_path / "run")[-1]["val_loss"], 1e-5
    )


def test_naming_the_same_source_does_not_let_a_branch_draw_validation_anew(tmp_path, corpus):
    train(tmp_path / "run", corpus, "run.stop_at_step=1")
    changes = f"data.source={corpus}", "data.validation_tokens=1280"
    with pytest.raises(JobError, match="cannot change"):
        invoke("branch", tmp_path / "run", "--to", tmp_path / "child", *changes)


def test_the_way_forward_that_a_refusal_gives_works(tmp_path):
    (source := tmp_path / "my text").mkdir()
    write_jsonl(source / "a.jsonl", sentences(200))
    train(tmp_path / "run", source, "run.stop_at_step=5")
    before = loss_of(tmp_path / "run")
    write_jsonl(source / "b.jsonl", sentences(200, 1))
    with pytest.raises(DataError, match=r"b\.jsonl is new") as refusal:
        train_here(tmp_path / "run")
    advice = str(refusal.value).split("`")[1].replace("NEW_DIR", str(child := tmp_path / "child"))
    invoke(*shlex.split(advice)[1:])
    assert loss_of(child) == before == loss_of(tmp_path / "run")
    train_here(child, ["run.stop_at_step=6"])
    shutil.rmtree(child / "checkpoints/step_00000006")  # as if it had been killed before saving
    train_here(child)
    hashes = (RunFolder(str(each)).notes()["validation_hash"] for each in (child, tmp_path / "run"))
    assert len(set(hashes)) == 1 and len(metrics(child)) == 20


@pytest.mark.parametrize("where", ["disk", "s3"])
def test_an_edit_of_the_same_size_is_seen_during_a_launch_and_after_it(tmp_path, s3, where):
    content = write_jsonl(tmp_path / "a.jsonl", sentences(4000)).read_bytes()
    fs, path = fsspec.url_to_fs(url := f"{s3.new_bucket() if where == 's3' else tmp_path}/b.jsonl")
    fs.pipe_file(path, content)
    opened = open_corpus(url)
    fs.pipe_file(path, content.replace(b'"2000 ', b'"2oo0 '))
    with pytest.raises(DataError, match=r"b\.jsonl: it has changed"):
        opened.chunks(opened.source.files[0])
    assert find_source(url).record.changes_since(opened.source.record) == ["b.jsonl has changed"]


@pytest.fixture
def released(tmp_path, monkeypatch):
    """Runs on a folder with splits, separators and copies, which today's rules read otherwise."""
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "stored"))
    return json.loads(Path("expected.json").read_text())


@pytest.mark.parametrize("how", ["by its folder", "by its command", "from its shards"])
@pytest.mark.parametrize("run", ["drawn", "apart"])
def test_a_released_run_goes_on_with_its_batches_and_validation_text(released, run, how):
    for limit in ("run.stop_at_step=5", "run.stop_at_step=null"):
        if how == "by its command":
            apart = ["data.validation_source=held.jsonl"] * (run == "apart")
            train_here("tiny", [*released["settings"], *apart, f"run.dir={run}", limit])
        else:
            train_here(run, [limit] + ["data.source=shards"] * (how == "from its shards"))
    assert column(metrics(run), "batch_hash") == released[run]["batch_hash"]
    assert metrics(run)[-1]["val_loss"] == pytest.approx(released[run]["val_loss"], abs=1e-4)
    assert loss_of(run) == pytest.approx(released[run]["val_loss"], abs=1e-4)


def test_a_released_run_notices_that_its_validation_source_was_edited(released):
    write_jsonl(Path("held.jsonl"), sentences(20))
    with pytest.raises(DataError, match="no longer gives that text"):
        train_here("apart")
    assert "drawn anew" in invoke(
        "branch", "apart", "--to", "child", "data.validation_source=held.jsonl"
    )
    train_here("child", ["data.passes=9"])


def test_a_branch_of_a_released_run_keeps_its_validation_text(released, corpus):
    invoke("branch", "drawn", "--to", "child", f"data.source={corpus}")
    assert loss_of("child") == loss_of("drawn")
    train_here("child")


def test_a_released_run_whose_validation_text_is_lost_needs_other_text(released):
    write_jsonl(Path("corpus/train.jsonl"), sentences(30))
    with pytest.raises(JobError, match=r"add data\.validation_source"):
        invoke("branch", "drawn", "--to", "child", "data.source=corpus")


def test_a_run_does_not_move_to_shards_that_were_cut_by_other_rules(tmp_path, corpus):
    train(tmp_path / "run", corpus, "run.stop_at_step=2")
    invoke("tokenize", "tiny", f"data.source={corpus}", "data.version=1", "--out", tmp_path / "old")
    with pytest.raises(DataError, match=r"under data\.version 1"):
        train_here(tmp_path / "run", [f"data.source={tmp_path}/old"])


def test_a_new_run_leaves_out_the_test_split_of_released_shards(released):
    assert not any(text.startswith("2 ") for text in documents("shards"))
    assert any(text.startswith("2 ") for text in documents("shards", version=1))
