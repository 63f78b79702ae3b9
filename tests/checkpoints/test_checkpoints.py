"""Damaged checkpoints, full disks, pruning, and what a resume accepts."""

import errno
import json
import resource
import shutil
from pathlib import Path

import pytest
import torch
from helpers import (
    assert_same_run,
    batch_hashes,
    checkpoint,
    column,
    contents,
    invoke,
    metrics,
    results,
    sentences,
    tokenizer_json,
    train,
    train_here,
    write_jsonl,
)

from slotstack.checkpoints import store
from slotstack.checkpoints.errors import CheckpointError
from slotstack.data.errors import DataError
from slotstack.model import load
from slotstack.trainer.errors import JobError, RunFailed
from slotstack.trainer.run.folder import RunFolder

FORMAT_1 = Path(__file__).parent.parent / "format_1"


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, corpus):
    train(run := tmp_path_factory.mktemp("unbroken"), corpus)
    return run


@pytest.fixture(scope="module")
def _stopped(tmp_path_factory, corpus):
    train(run := tmp_path_factory.mktemp("stopped"), corpus, "run.stop_at_step=10")
    return run


@pytest.fixture
def run(_stopped, tmp_path):
    """Stopped at step 10 of 20, with checkpoints of steps 5 and 10."""
    return shutil.copytree(_stopped, tmp_path / "run")


def at(run, step):
    return run / f"checkpoints/step_{step:08}"


def steps(run):
    return RunFolder(str(run)).checkpoints.steps()


def flip(path, position):
    content = bytearray(path.read_bytes())
    content[position] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "flipped weight": lambda folder: flip(folder / "model.safetensors", -100),
    "flipped cursor": lambda folder: flip(
        folder / "manifest.json", (folder / "manifest.json").read_text().index('"token": ') + 10
    ),
    "truncated": lambda folder: (folder / "optimizer.safetensors").write_bytes(b"\0" * 9),
    "empty manifest": lambda folder: (folder / "manifest.json").write_bytes(b""),
    "no manifest": lambda folder: (folder / "manifest.json").unlink(),
    "no weights": lambda folder: (folder / "model.safetensors").unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_reported_and_the_one_before_is_used(run, unbroken, damage, caplog):
    DAMAGE[damage](at(run, 10))
    train_here(run)
    assert "passing over the checkpoint of step 10" in caplog.text
    assert_same_run(run, unbroken)


@pytest.mark.parametrize("damage", [*DAMAGE.values(), shutil.rmtree])
def test_with_no_sound_checkpoint_a_run_is_not_started_again(run, damage):
    for step in (5, 10):
        damage(at(run, step))
    before = contents(run)
    with pytest.raises(CheckpointError, match="no sound checkpoint"):
        train_here(run)
    assert contents(run) == before


def test_a_newer_format_is_refused_and_not_passed_over(run):
    path = at(run, 10) / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 2}))
    with pytest.raises(CheckpointError, match=r"format 2.*upgrade"):
        train_here(run)


def test_format_1_always_opens(tmp_path):
    stored = shutil.copytree(FORMAT_1, tmp_path / "stored")
    expected = json.loads((stored / "expected.json").read_text())
    invoke("export", stored / "run", tmp_path / "export")
    for folder in (stored / "export", tmp_path / "export"):
        logits = load(folder)(torch.tensor([[256, 104, 105]]))[0, -1, 97:101]
        assert logits.tolist() == pytest.approx(expected["logits"], abs=1e-5)
    assert batch_hashes(stored / "shards") == batch_hashes(stored / "corpus.jsonl")
    train_here(stored / "run", [f"data.source={stored}/corpus.jsonl"])
    rows = metrics(stored / "run")
    assert column(rows, "batch_hash") == expected["batch_hash"]
    assert column(rows, "loss") == pytest.approx(expected["loss"], abs=1e-4)


@pytest.mark.parametrize("noticed", ["before the save", "during the save"])
def test_a_full_disk_costs_no_checkpoint_and_training_goes_on(run, unbroken, noticed, caplog):
    before = contents(run / "checkpoints")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.MonkeyPatch.context() as patch:
        if noticed == "before the save":
            patch.setattr("slotstack.checkpoints.folder.Folder.free_bytes", lambda _: 10**6)
        else:  # the weights fit, and the optimizer's state does not
            size = (at(run, 10) / "model.safetensors").stat().st_size
            resource.setrlimit(resource.RLIMIT_FSIZE, (size + 1000, limits[1]))
        try:
            with pytest.raises(RunFailed, match=r"could not save step 20.*resumed from step 10"):
                train_here(run, ["checkpoint.keep=1"])
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "could not save step 15" in caplog.text
    assert contents(run / "checkpoints") == before
    assert json.loads(invoke("status", run, "--json"))["state"] == "failed"
    train_here(run)
    assert_same_run(run, unbroken)


def test_a_save_that_fails_once_is_made_up_for(run, unbroken, monkeypatch):
    write, failed = store.CheckpointStore.write, []

    def full_once(self, saved, last_good):
        if not failed:
            failed.append(saved.manifest.step)
            raise OSError(errno.ENOSPC, "No space left on device")
        write(self, saved)

    monkeypatch.setattr(store.CheckpointStore, "write", full_once)
    train_here(run)
    assert (failed, steps(run)) == ([15], [10, 16, 20])
    assert_same_run(run, unbroken)


def test_pruning_keeps_the_last_the_milestones_and_what_is_not_ours(run):
    (at(run, 5) / "notes.txt").write_text("mine")
    (run / "checkpoints/best").mkdir()
    train_here(
        run, ["checkpoint.every_steps=1", "checkpoint.keep=2", "checkpoint.milestone_steps=7"]
    )
    assert steps(run) == [14, 16, 19, 20]  # decay begins after 16
    assert [path.name for path in at(run, 5).iterdir()] == ["notes.txt"]
    assert (run / "checkpoints/best").is_dir()


def test_saves_come_by_the_clock_too(run):
    train_here(
        run, ["checkpoint.every_steps=99", "checkpoint.every_minutes=1e-6", "checkpoint.keep=99"]
    )
    assert set(steps(run)) - {5, 10, 16, 20}


def test_a_resume_lists_the_changes_that_it_refuses(run):
    before = contents(run)
    with pytest.raises(JobError, match=r"run.seed 0 -> 1, optimizer.lr 0.005 -> 0.1\. .*branch"):
        train_here(run, ["optimizer.lr=0.1", "run.seed=1", "train.micro_batch=1"])
    assert contents(run) == before


def test_a_run_may_be_lengthened_until_it_decays(run, corpus, tmp_path):
    train(run, corpus, "train.steps=30", "schedule.warmup_steps=null")
    train(tmp_path / "planned", corpus, "train.steps=30")
    assert_same_run(run, tmp_path / "planned")
    with pytest.raises(JobError, match=r"train\.steps 30 -> 40.*branch"):
        train(run, corpus, "train.steps=40")


def test_changed_data_is_refused_and_moved_data_resumes(run, corpus, unbroken, tmp_path):
    changed = write_jsonl(tmp_path / corpus.name, sentences(1499))
    with pytest.raises(DataError, match=r"corpus\.jsonl has changed"):
        train_here(run, [f"data.source={changed}"])
    (tmp_path / "tokenizer.json").write_bytes(tokenizer_json())
    with pytest.raises(DataError, match="not the tokenizer"):
        train_here(run, [f"data.tokenizer={tmp_path}"])
    train_here(run, [f"data.source={shutil.copy(corpus, tmp_path / 'moved.jsonl')}"])
    assert_same_run(run, unbroken)


def test_a_folder_that_is_not_a_run_is_not_written_over(tmp_path, corpus):
    (tmp_path / "metrics.jsonl").write_text("mine")
    with pytest.raises(JobError, match="would be overwritten"):
        train(tmp_path, corpus)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_branch_that_decays_is_the_run_planned_that_way(run, corpus, tmp_path):
    before = contents(run)
    invoke("branch", run, "--to", tmp_path / "now", "--step", 5, "--decay", 3)
    train_here(tmp_path / "now")
    train(tmp_path / "planned", corpus, "train.steps=8", "schedule.decay_steps=3")
    assert_same_run(tmp_path / "now", tmp_path / "planned")
    assert contents(run) == before
    parent, child = (RunFolder(str(folder)).notes() for folder in (run, tmp_path / "now"))
    assert (child["branched_from"]["step"], child["wandb_id"] != parent["wandb_id"]) == (5, True)


def test_a_finished_run_is_extended_from_before_its_decay(unbroken, corpus, tmp_path):
    assert "at step 16" in invoke("branch", unbroken, "--to", tmp_path / "more", "train.steps=30")
    train_here(tmp_path / "more")
    train(tmp_path / "planned", corpus, "train.steps=30")
    assert_same_run(tmp_path / "more", tmp_path / "planned")


def test_a_branch_tries_other_settings_and_other_data(run, unbroken, tmp_path):
    invoke("branch", run, "--to", tmp_path / "slow", "optimizer.lr=1e-4")
    train_here(tmp_path / "slow")
    rows = results(tmp_path / "slow")
    assert rows[:10] == results(unbroken)[:10] and rows[10]["lr"] == 1e-4
    assert column(rows, "batch_hash") == column(results(unbroken), "batch_hash")

    other = write_jsonl(tmp_path / "other.jsonl", sentences(500, seed=1))
    invoke("branch", run, "--to", tmp_path / "other", f"data.source={other}")
    assert checkpoint(tmp_path / "other").manifest.cursor["token"] == 0
    train_here(tmp_path / "other")
    assert column(metrics(tmp_path / "other"), "step") == list(range(1, 21))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["model.layers=3"], "model.layers 2 -> 3"),
        (["data.validation_tokens=64"], "cannot change"),
        (["train.steps=10"], "would end at step 10"),
        (["--decay", 3, "train.steps=50"], "--decay sets"),
    ],
)
def test_an_impossible_branch_is_refused(run, tmp_path, arguments, message):
    with pytest.raises(JobError, match=message):
        invoke("branch", run, "--to", tmp_path / "new", *arguments)
    assert not (tmp_path / "new").exists()
    with pytest.raises(JobError, match="not empty"):
        invoke("branch", run, "--to", run)
