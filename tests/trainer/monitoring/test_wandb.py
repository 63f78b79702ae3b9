"""wandb ends up equal to metrics.jsonl, and a sick run says so everywhere."""

import json
import logging
import math
import random
import shutil
import subprocess
import sys

import pytest
from fake_wandb import FakeWandb
from helpers import (
    at_steps,
    invoke,
    kill_all,
    metrics,
    small,
    started,
    train,
    train_here,
    wait_until,
)

from slotstack.trainer.distributed.engine import Gradient
from slotstack.trainer.errors import Diverged
from slotstack.trainer.monitoring.spikes import SpikeDetector
from slotstack.trainer.run.folder import RunFolder
from slotstack.trainer.run.status import Status, write_status
from slotstack.trainer.validation import Validator

ONLINE, OFFLINE = "wandb.mode=auto", "wandb.mode=offline"
TIMINGS = {"tokens_per_s", "data_wait_s", "elapsed_s"}


@pytest.fixture
def service(monkeypatch):
    with FakeWandb() as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        yield server


def stored(service, run, suffix=""):
    return service.runs[RunFolder(str(run)).notes()["wandb_id"] + suffix]


def assert_mirrors(mirror, run, but=frozenset()):
    rows = [{k: row[k] for k in row.keys() - {"batch_hash", *but}} for row in metrics(run)]
    assert [each["step"] for each in mirror.history] == [row["step"] for row in rows]
    assert [
        {k: got.get(k) for k in row} for got, row in zip(mirror.history, rows, strict=True)
    ] == rows


def lose_checkpoint(run, step):
    shutil.rmtree(run / f"checkpoints/step_{step:08}")


@pytest.mark.parametrize("can_rewind", [True, False])
def test_steps_that_are_trained_again_stand_once(service, corpus, tmp_path, can_rewind):
    service.can_rewind = can_rewind
    train(tmp_path, corpus, ONLINE, "run.stop_at_step=13")
    lose_checkpoint(tmp_path, 13)
    train(tmp_path, corpus, ONLINE)
    assert_mirrors(stored(service, tmp_path), tmp_path, but=() if can_rewind else TIMINGS)
    assert stored(service, tmp_path).exit_code == 0


def test_an_offline_spell_is_made_up_with_its_pictures(service, corpus, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    for mode, limit in (
        (ONLINE, 3),
        (OFFLINE, 12),
        (ONLINE, 15),
        (OFFLINE, "null"),
        (ONLINE, "null"),
    ):
        train(tmp_path, corpus, mode, "diagnostics.every_steps=9", f"run.stop_at_step={limit}")
    assert_mirrors(mirror := stored(service, tmp_path), tmp_path)
    assert [row["step"] for row in mirror.history if "diagnostics/heat_maps" in row] == [9, 18]
    assert f"wandb is offline, and logs to {tmp_path}/wandb/offline-run-" in caplog.text


@pytest.mark.slow
def test_offline_logs_can_be_synced_and_gone_on_from(service, corpus, tmp_path):
    for limit in (4, 9):
        train(tmp_path, corpus, OFFLINE, f"run.stop_at_step={limit}")
    for folder in sorted(
        tmp_path.glob("wandb/offline-run-*"), key=lambda path: path.stat().st_mtime
    ):
        sync = [sys.executable, "-m", "wandb", "sync", folder]
        subprocess.run(sync, check=True, cwd=tmp_path, timeout=100)
    train(tmp_path, corpus, ONLINE)
    assert_mirrors(stored(service, tmp_path), tmp_path)


@pytest.mark.slow
def test_rows_that_a_kill_left_unsent_are_sent(service, corpus, tmp_path):
    long = "train.steps=4000", "data.passes=100", ONLINE
    with started(small(tmp_path, corpus, *long), **service.environment) as process:
        wait_until(lambda: service.runs and len(metrics(tmp_path)) > 30, process)
        kill_all(process)
    wait_until(lambda: "failed" in invoke("status", tmp_path))
    train(tmp_path, corpus, *long, f"run.stop_at_step={len(metrics(tmp_path)) + 3}")
    assert_mirrors(stored(service, tmp_path), tmp_path)


def test_rows_that_only_wandb_has_are_kept(service, corpus, tmp_path):
    train(tmp_path, corpus, ONLINE, "run.stop_at_step=9")
    (tmp_path / "checkpoints/step_00000009/record.zip").unlink()
    (tmp_path / "metrics.jsonl").unlink()
    train(tmp_path, corpus, ONLINE)
    assert [row["step"] for row in stored(service, tmp_path).history] == list(range(1, 21))


def test_a_dump_that_cannot_be_read_costs_no_row(service, corpus, tmp_path, monkeypatch):
    train(tmp_path, corpus, "run.stop_at_step=9")
    monkeypatch.setattr("slotstack.trainer.monitoring.wandb_mirror.read_dumps", lambda *_: 1 / 0)
    train(tmp_path, corpus, ONLINE)
    assert_mirrors(stored(service, tmp_path), tmp_path)


def test_a_branch_has_one_wandb_run_with_its_parents_history(service, corpus, tmp_path):
    train(tmp_path / "parent", corpus, "run.stop_at_step=7")
    invoke("branch", tmp_path / "parent", "--to", child := tmp_path / "child", ONLINE)
    with at_steps({8: lambda: 1 / 0}), pytest.raises(ZeroDivisionError):
        train_here(child)
    train_here(child)
    (mirror,) = service.runs.values()
    assert_mirrors(mirror, child)


@pytest.mark.slow
def test_a_launch_that_has_lost_its_run_does_not_end_it_in_wandb(service, corpus, tmp_path):
    long = "train.steps=40000", "data.passes=100", ONLINE
    with started(small(tmp_path, corpus, *long), **service.environment) as process:
        wait_until(lambda: service.runs and len(metrics(tmp_path)) > 30, process)
        write_status(RunFolder(str(tmp_path)), Status("running", 0, 1, owner="another"))
        assert "took over" in process.communicate(timeout=100)[0]
    assert (stored(service, tmp_path).exit_code, stored(service, tmp_path).alerts) == (None, [])


def test_a_row_waits_for_its_validation(service, corpus, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Validator, "measure", lambda *_: None)  # as when a signal cuts it short
        train(tmp_path, corpus, ONLINE, "run.stop_at_step=5")
    service.can_rewind = False
    train(tmp_path, corpus, ONLINE)
    assert_mirrors(mirror := stored(service, tmp_path), tmp_path)
    assert "val_loss" in mirror.history[4]


def test_a_deleted_run_is_made_anew_and_a_refusal_logs_offline(service, corpus, tmp_path):
    train(tmp_path, corpus, ONLINE, "run.stop_at_step=4")
    service.deleted.add(service.runs.popitem()[0])
    service.is_refusing = True
    train(tmp_path, corpus, ONLINE, "run.stop_at_step=8")
    assert len(list(tmp_path.glob("wandb/offline-run-*/*.wandb"))) == 1
    service.is_refusing = False
    train(tmp_path, corpus, ONLINE)
    assert_mirrors(stored(service, tmp_path, "-2"), tmp_path)


def test_a_crash_and_a_failed_save_send_alerts(service, corpus, tmp_path, monkeypatch):
    def fill():
        monkeypatch.setattr("slotstack.checkpoints.folder.Folder.free_bytes", lambda _: 0)

    def crash():
        raise OSError("403 for https://cdn.example/file?Signature=verysecret")

    with at_steps({7: fill, 12: crash}), pytest.raises(OSError, match="403"):
        train(tmp_path, corpus, ONLINE)
    mirror = stored(service, tmp_path)
    assert [title for title, _ in mirror.alerts] == ["A save has failed", "The run has ended early"]
    assert mirror.exit_code == 1 and "https://cdn.example/file" in mirror.alerts[1][1]
    assert "verysecret" not in repr(mirror) + (tmp_path / "status.json").read_text()


def test_a_run_that_ends_in_nan_has_failed_however_often_it_is_launched(corpus, tmp_path):
    for _ in range(2):
        with pytest.raises(Diverged, match="not finite"):
            train(tmp_path, corpus, "train.steps=1", "schedule.warmup_steps=0", "optimizer.lr=1e30")
        status = json.loads(invoke("status", tmp_path, "--json"))
        assert (status["state"], status["diverged"]) == ("failed", True)


@pytest.mark.parametrize("lr", [0.005, 5])
def test_a_result_worse_than_the_prior_is_said(service, corpus, tmp_path, lr):
    run, text = tmp_path / "run", "is worse than the unigram prior's"
    train(run, corpus, ONLINE, f"optimizer.lr={lr}")
    invoke("report", run, "--out", tmp_path / "report.html")
    mirror, page = (
        stored(service, run),
        (tmp_path / "report.html").read_text().replace("&#39;", "'"),
    )
    said = [invoke("status", run), page, repr(mirror.alerts).replace("\\", ""), mirror.summary]
    assert [text in each for each in said] == [lr == 5] * 4


def test_a_jump_in_the_loss_is_a_spike_though_the_gradient_is_calm():
    draw, detector = random.Random(0), SpikeDetector([], most_dumps=3)
    losses = [(2.4 + 8 * math.exp(-step / 30)) * draw.gauss(1, 0.03) for step in range(3000)]
    losses[200:203] = 3.0, 3.6, 4.1
    spikes = {step: detector.observe(step, Gradient(loss, 1)) for step, loss in enumerate(losses)}
    found = {step: spike.title for step, spike in spikes.items() if spike}
    assert {201, 202} <= found.keys() <= {200, 201, 202} and found[202] == "Loss spike"
