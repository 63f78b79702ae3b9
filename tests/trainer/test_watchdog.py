"""Each phase of a launch ends by itself if it hangs, and a slow source is no hang."""

import threading
from pathlib import Path

import pytest
from helpers import metrics, small, started, train

from slotstack.checkpoints.store import CheckpointStore
from slotstack.trainer.distributed import watchdog
from slotstack.trainer.monitoring.diagnostics import Diagnostics
from slotstack.trainer.run.folder import RunFolder
from slotstack.trainer.run.saver import Saver

STALLED = Path(__file__).with_name("stalled.py")


def launch(run, corpus, stall, *settings):
    limits = "run.hang_minutes=0.15", "checkpoint.outage_minutes=0.01"
    arguments = small(run, corpus, "train.steps=5", *limits, *settings)
    with started(arguments, 2, job=STALLED, STALL=stall) as process:
        output = process.communicate(timeout=200)[0]
    return process.returncode, output


@pytest.mark.slow
@pytest.mark.parametrize(
    "stall",
    [
        "1 inf torch.distributed init_process_group",
        "0 inf slotstack.checkpoints.store:CheckpointStore write",
        "1 inf torch.distributed destroy_process_group",
    ],
)
def test_a_hang_ends_the_launch_with_the_stacks(tmp_path, corpus, stall):
    code, output = launch(tmp_path, corpus, stall)
    assert code != 0 and "Timeout (" in output and "in stalled" in output


@pytest.mark.slow
def test_rank_0_may_read_for_longer_than_a_hang(tmp_path, corpus):
    code, output = launch(tmp_path, corpus, "0 12 slotstack.data.loader:Loader held_out")
    assert (code, len(metrics(tmp_path))) == (0, 5), output


def test_a_dump_that_always_fails_loses_no_step(tmp_path, corpus, monkeypatch):
    monkeypatch.setattr(Diagnostics, "dump", lambda *_, **__: 1 / 0)
    for saved in (3, 6):
        with pytest.raises(ZeroDivisionError):
            train(tmp_path, corpus, "diagnostics.every_steps=3")
        assert RunFolder(str(tmp_path)).checkpoints.steps()[-1] == saved


def test_an_upload_that_makes_progress_is_given_more_time(corpus, s3, monkeypatch):
    write, wait, timers = CheckpointStore.write, Saver.wait, []
    has_waited = threading.Event()

    def once_waited_for(store, checkpoint, last_good):
        has_waited.wait()
        timers.clear()
        write(store, checkpoint)

    monkeypatch.setattr(CheckpointStore, "write", once_waited_for)
    monkeypatch.setattr(Saver, "wait", lambda saver, _: has_waited.set() or wait(saver, 60))
    monkeypatch.setattr(watchdog, "_arm", timers.append)
    train(s3.new_bucket() + "/run", corpus, "run.stop_at_step=1")
    assert timers[:2] == [30, 20]  # renewed for the storage, and then back to run.hang_minutes
