"""A save depends on nothing but its storage, and the work that is unsaved stays bounded."""

import json
import logging
import shutil

import pytest
from faults import SIDE_FILES
from helpers import (
    assert_same_run,
    at_steps,
    checkpoint,
    column,
    invoke,
    results,
    sentences,
    train,
    train_here,
    wait_until,
    write_jsonl,
)

from slotstack.checkpoints import store
from slotstack.data.errors import DataError, Outage
from slotstack.trainer.errors import Diverged, JobError, RunFailed
from slotstack.trainer.run.folder import RunFolder
from slotstack.trainer.run.status import read_status

DAMAGE = {
    "removed": lambda path: path.unlink(),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 4]),
    "other JSON": lambda path: path.write_text("[1]\n"),
}
LONG = "train.steps=100", "schedule.decay_steps=0"


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, corpus):
    train(run := tmp_path_factory.mktemp("unbroken"), corpus)
    return run


@pytest.fixture(scope="module")
def stopped(tmp_path_factory, corpus):
    train(run := tmp_path_factory.mktemp("stopped"), corpus, "run.stop_at_step=10")
    return run


def steps(run):
    return RunFolder(str(run)).checkpoints.steps()


def assert_whole(run, unbroken):
    assert_same_run(run, unbroken)
    ours, theirs = RunFolder(str(run)), RunFolder(str(unbroken))
    assert ours.notes()["unigram_val_loss"] == theirs.notes()["unigram_val_loss"]
    assert all(ours.read(name) == theirs.read(name) for name in ("source.json", "validation.json"))
    assert read_status(ours).state == "done"


@pytest.mark.parametrize("how", ["files removed", "metrics cut short", "folder renamed"])
def test_what_is_lost_during_training_is_written_again(tmp_path, corpus, unbroken, how):
    run = tmp_path / "run"
    harm = {
        "files removed": lambda: [(run / name).unlink() for name in SIDE_FILES],
        "metrics cut short": lambda: DAMAGE["cut short"](run / "metrics.jsonl"),
        "folder renamed": lambda: run.rename(tmp_path / "renamed"),
    }
    with at_steps({7: harm[how]}):
        train(run, corpus)
    assert_whole(run, unbroken)


@pytest.mark.parametrize("damage", DAMAGE)
def test_what_is_lost_between_launches_comes_from_the_checkpoint(
    tmp_path, corpus, stopped, unbroken, damage
):
    run = shutil.copytree(stopped, tmp_path / "run")
    for name in SIDE_FILES:
        DAMAGE[damage](run / name)
    for arguments in (["status", run], ["report", run, "--out", tmp_path / "report.html"]):
        with pytest.raises(JobError, match=r"status\.json"):
            invoke(*arguments)
    train_here(run)
    assert_whole(run, unbroken)
    assert RunFolder(str(run)).notes()["wandb_id"] == RunFolder(str(stopped)).notes()["wandb_id"]


def test_metrics_that_no_checkpoint_has_leave_a_gap_and_no_wrong_number(
    tmp_path, stopped, unbroken
):
    run = shutil.copytree(stopped, tmp_path / "run")
    (run / "checkpoints/step_00000010/record.zip").unlink()
    lines = (run / "metrics.jsonl").read_text().splitlines(keepends=True)
    (run / "metrics.jsonl").write_text("".join(lines[:4]) + "[5]\n")
    train_here(run)
    rows, whole = results(run), results(unbroken)
    assert (rows[:4], rows[5:]) == (whole[:4], whole[10:])
    assert rows[4]["step"] == 10 and rows[4].items() <= whole[9].items() and "val_loss" in rows[4]
    compared = json.loads(invoke("compare", run, "--against", unbroken, "--json"))
    assert json.dumps(compared).count('"val_loss"') > 2


@pytest.mark.parametrize("kept", [0, 0.25, 0.85])
@pytest.mark.parametrize(
    "lost",
    ["checkpoints/step_00000020/model.safetensors", "metrics.jsonl", "job.yaml", "validation.json"],
)
def test_a_finished_run_that_has_lost_something_is_finished_again(tmp_path, unbroken, lost, kept):
    run = shutil.copytree(unbroken, tmp_path / "run")
    content = (run / lost).read_bytes()
    (run / lost).write_bytes(content[: int(kept * len(content))])
    train_here(run)
    assert_whole(run, unbroken)
    assert checkpoint(run).manifest.step == 20


def test_a_disk_with_room_for_two_checkpoints_keeps_the_newest(small_disk, corpus, unbroken):
    run, size = small_disk.path / "run", checkpoint(unbroken).size
    small_disk.fill(leaving=store._SPARE_BYTES + int(3.6 * size))  # and the one before the decay
    train(run, corpus, "checkpoint.every_steps=2", "checkpoint.keep=9")
    assert steps(run) == [16, 18, 20]
    assert_whole(run, unbroken)


def test_no_room_is_made_while_the_newest_checkpoint_is_damaged(small_disk, corpus, unbroken):
    run = small_disk.path / "run"

    def harm():
        DAMAGE["cut short"](run / "checkpoints/step_00000010/model.safetensors")
        small_disk.fill(leaving=store._SPARE_BYTES + checkpoint(unbroken).size // 2)

    with at_steps({12: harm}), pytest.raises(RunFailed, match="could not save step 20"):
        train(run, corpus)
    small_disk.empty()
    train_here(run)
    assert_whole(run, unbroken)


def test_a_full_disk_shows_in_the_status_and_stops_the_run_at_two_intervals(small_disk, corpus):
    run = small_disk.path / "run"

    def shows():
        wait_until(lambda: "could not save step 15" in invoke("status", run))

    with at_steps({12: small_disk.fill, 17: shows}), pytest.raises(RunFailed, match="from step 10"):
        train(run, corpus, *LONG)
    status = read_status(RunFolder(str(run)))
    assert (status.state, status.step, steps(run)) == ("failed", 20, [5, 10])


def test_a_failed_save_does_not_hide_a_divergence(tmp_path, corpus, monkeypatch):
    monkeypatch.setattr("slotstack.checkpoints.folder.Folder.free_bytes", lambda _: 0)
    with pytest.raises(Diverged, match=r"not finite.*could not save step 2"):
        train(tmp_path, corpus, "optimizer.lr=1e30", "checkpoint.every_steps=2")


def test_the_clock_bounds_unsaved_work_too(tmp_path, corpus, monkeypatch):
    monkeypatch.setattr("slotstack.checkpoints.folder.Folder.free_bytes", lambda _: 0)
    now = [0]
    monkeypatch.setattr(
        "slotstack.trainer.run.saver.time", type("", (), {"monotonic": lambda: now[0]})
    )
    minutes = {step: lambda: now.__setitem__(0, now[0] + 61) for step in range(1, 23)}
    rarely = "checkpoint.every_steps=1000", "validation.every_steps=1000"
    with at_steps(minutes), pytest.raises(RunFailed, match="could not save step 22"):
        train(
            tmp_path, corpus, *LONG, *rarely
        )  # each step takes a minute, and saves come every ten


@pytest.fixture
def expired(s3, corpus):
    """A run whose credentials expired at step 12, so that steps 15 and 20 were not uploaded."""
    run = s3.new_bucket() + "/run"
    message = "ExpiredToken.*from step 20 on this machine, and from step 10 elsewhere"
    with (
        at_steps({12: lambda: s3.expired.add("test-key")}),
        pytest.raises(RunFailed, match=message),
    ):
        train(run, corpus, *LONG)
    s3.reset()
    folder = RunFolder(run)
    folder.write(
        "status.json", json.dumps(json.loads(folder.read("status.json")) | {"updated": 0}).encode()
    )
    return run


def test_a_checkpoint_that_could_not_be_uploaded_is_taken_up(expired, corpus, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    assert (steps(expired), RunFolder(expired).unsent.steps()) == ([5, 10], [20])
    train(expired, corpus, *LONG, "run.stop_at_step=22")
    assert "resuming from step 20" in caplog.text
    assert (steps(expired), RunFolder(expired).unsent.steps()) == ([10, 20, 22], [])
    train(tmp_path, corpus, *LONG, "run.stop_at_step=22")
    assert_same_run(expired, tmp_path)


def test_it_is_not_taken_up_by_another_run_at_the_same_url(expired, corpus):
    RunFolder(expired)._fs.rm(expired, recursive=True)
    assert len(train(expired, corpus, "run.seed=1", "run.stop_at_step=2")) == 2


def test_an_outage_of_the_storage_stops_the_run_for_a_later_try(s3, corpus, monkeypatch):
    run, write = s3.new_bucket() + "/run", store.CheckpointStore.write

    def unreachable(self, saved, last_good=None):
        if saved.manifest.step > 5 and not self._run.local:
            raise ConnectionError
        write(self, saved)

    monkeypatch.setattr(store.CheckpointStore, "write", unreachable)
    with pytest.raises(Outage, match="from step 15 on this machine, and from step 5 elsewhere"):
        train(run, corpus, *LONG, "checkpoint.outage_minutes=0.01")
    assert read_status(RunFolder(run)).state == "stopped"


@pytest.mark.parametrize("source", ["", "/**/*.jsonl"], ids=["folder", "glob"])
def test_a_run_may_lie_inside_its_corpus(tmp_path, source):
    write_jsonl(tmp_path / "text.jsonl", sentences(300))
    for limit in (5, 8):
        rows = train(tmp_path / "runs/a", f"{tmp_path}{source}", f"run.stop_at_step={limit}")
    assert column(rows, "step") == list(range(1, 9))


def test_a_damaged_cache_is_made_again_and_a_full_one_is_named(tmp_path, small_disk, monkeypatch):
    monkeypatch.setenv("SLOTSTACK_CACHE", str(small_disk.path))
    source = write_jsonl(tmp_path / "text.jsonl", sentences(4000))
    train(tmp_path / "whole", source, "run.stop_at_step=2")
    (piece,) = (small_disk.path / "pieces").iterdir()
    piece.write_bytes(piece.read_bytes().replace(piece.read_bytes()[900:940], bytes(40)))
    train(tmp_path / "run", source, "run.stop_at_step=2")
    assert_same_run(tmp_path / "run", tmp_path / "whole")
    piece.unlink()
    small_disk.fill()
    with pytest.raises(DataError, match=r"^cannot write to the cache.*SLOTSTACK_CACHE"):
        train(tmp_path / "other", source)
