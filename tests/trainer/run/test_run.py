"""A run closes all that it opened, and says in its status how it ended."""

import faulthandler
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import checkpoint, column, invoke, metrics, small, train, wandb_records

from slotstack.checkpoints.folder import Folder
from slotstack.data.loader import Loader
from slotstack.trainer.background import BackgroundWriter
from slotstack.trainer.errors import RunFailed
from slotstack.trainer.run.status import read_status
from slotstack.trainer.validation import Validator

# A process of its own, so that nothing left by another test can hide what the run leaves.
LEAK_CHECK = """
import pkgutil, signal, sys, threading
from pathlib import Path

import psutil
import torch.distributed as dist
from slotstack.trainer.config.job_file import load_job
from slotstack.trainer.loop import train
from slotstack.data.locks import is_locked

def held():
    return {
        "processes": [child.cmdline() for child in psutil.Process().children(recursive=True)],
        "threads": [thread.name for thread in threading.enumerate()],
        "handlers": [signal.getsignal(number) for number in signal.valid_signals()],
        "group": dist.is_initialized(),
    }

def fail(*_, **__):
    raise KeyboardInterrupt if "update" in target else MemoryError("planted")

before, job = held(), load_job("tiny", sys.argv[2:])
for target in sys.argv[1].split():
    owner, name = pkgutil.resolve_name(target.rpartition(".")[0]), target.rpartition(".")[2]
    original = getattr(owner, name)
    setattr(owner, name, fail)
    try:
        train(job)
    except (MemoryError, KeyboardInterrupt):
        assert held() == before, (target, held())
        assert not is_locked(Path(job.run.dir, ".lock")), target
    else:
        raise SystemExit(f"{target} was never called")
    setattr(owner, name, original)
train(job)
assert held() == before, held()
"""
PHASES = [
    "slotstack.data.loader:Loader.held_out",
    "slotstack.trainer.run.context.engine_at",
    "slotstack.trainer.run.folder:RunFolder.describe",
    "slotstack.trainer.distributed.engine:Engine.update",
    "slotstack.trainer.monitoring.diagnostics:Diagnostics.dump",
    "slotstack.trainer.validation:Validator.measure",
    "slotstack.trainer.run.recorder:FolderRecorder.finish",
]


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [["wandb.mode=offline"], ["engine.name=deepspeed", "train.compile=true"]],
    ids=["wandb", "deepspeed and the compiler"],
)
def test_an_exception_leaves_no_process_thread_lock_or_handler(corpus, tmp_path, settings):
    (script := tmp_path / "script.py").write_text(LEAK_CHECK)
    arguments = small(tmp_path / "run", corpus, "diagnostics.every_steps=3", *settings)
    call = [sys.executable, script, " ".join(PHASES), *arguments]
    subprocess.run(call, check=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert column(metrics(tmp_path / "run"), "step") == list(range(1, 21))


def test_an_exception_is_recorded_and_the_watchdog_is_called_off(corpus, tmp_path, monkeypatch):
    timers = []
    monkeypatch.setattr(faulthandler, "dump_traceback_later", lambda *_, **__: timers.append("set"))
    monkeypatch.setattr(faulthandler, "cancel_dump_traceback_later", lambda: timers.append("off"))
    monkeypatch.setattr(Validator, "measure", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, corpus)
    status = read_status(Folder(str(tmp_path)))
    assert (status.state, status.last_checkpoint, status.diverged) == ("failed", 5, False)
    assert "ZeroDivisionError" in status.message and timers[-2:] == ["set", "off"]


def test_a_run_may_be_started_from_another_thread(corpus, tmp_path):
    with ThreadPoolExecutor() as pool:
        assert len(pool.submit(train, tmp_path, corpus, "run.stop_at_step=2").result()) == 2


def test_a_killed_loader_ends_the_run_with_a_save(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr("slotstack.data.loader._AHEAD_BATCHES", 1)
    next_batch = Loader.next_batch

    def killed_at_step_3(loader, timeout):
        if len(metrics(tmp_path)) == 3:
            loader._items._process.kill()
        return next_batch(loader, timeout)

    monkeypatch.setattr(Loader, "next_batch", killed_at_step_3)
    with pytest.raises(RunFailed, match=r"reader was killed.*resumed from step"):
        train(tmp_path, corpus, "train.steps=400", "run.stop_at_step=399")
    assert checkpoint(tmp_path).manifest.step == len(metrics(tmp_path))


def test_divergence_is_a_field_of_the_status_also_in_an_older_run(corpus, tmp_path):
    with pytest.raises(RunFailed, match="not finite"):
        train(tmp_path, corpus, "optimizer.lr=1e30")
    assert json.loads(invoke("status", tmp_path, "--json"))["diverged"]
    older = json.loads((tmp_path / "status.json").read_text())
    del older["diverged"]
    for message, expected in [
        ("the loss or gradient was not finite 5 steps in a row; `slotstack branch` can…", True),
        ("could not save step 20", False),
    ]:
        (tmp_path / "status.json").write_text(json.dumps(older | {"message": message}))
        assert read_status(Folder(str(tmp_path))).diverged == expected


@pytest.mark.slow
def test_wandb_hears_that_a_run_crashed(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(Validator, "measure", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, corpus, "wandb.mode=offline")
    (file,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert [each.exit.exit_code for each in wandb_records(file) if each.HasField("exit")] == [1]


def test_a_writer_reports_each_failure_and_frees_whoever_waits_for_a_dropped_task(caplog):
    writer, is_free = BackgroundWriter("lost"), threading.Event()
    for _ in range(2):
        writer.submit(lambda: 1 / 0)
    assert writer.wait() and caplog.text.count("lost: division by zero") == 2
    writer.submit(is_free.wait)
    writer.submit(int)
    assert not writer.wait(0)
    writer.close(seconds=0)
    is_over = writer.wait(60)
    is_free.set()
    assert is_over
