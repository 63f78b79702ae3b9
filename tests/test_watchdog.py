"""Each phase of a launch ends by itself if it hangs, and a slow source is no hang."""

from pathlib import Path

import pytest
from helpers import metrics, small, started

from slotstack.trainer.run_folder import RunFolder

STALLED = Path(__file__).with_name("stalled.py")


def launch(run, corpus, stall, *settings):
    limits = "run.hang_minutes=0.15", "checkpoint.outage_minutes=0.01"
    arguments = small(run, corpus, "train.steps=5", *limits, *settings)
    with started(arguments, 2, job=STALLED, STALL=stall) as process:
        output = process.communicate(timeout=200)[0]
    return process.returncode, output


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


def test_the_lead_may_read_for_longer_than_a_hang(tmp_path, corpus):
    code, output = launch(tmp_path, corpus, "0 12 slotstack.data.reader:Reader held_out")
    assert (code, len(metrics(tmp_path))) == (0, 5), output


def test_a_fault_in_the_first_dump_does_not_restart_the_run_from_nothing(tmp_path, corpus):
    stall = "1 inf slotstack.trainer.diagnostics:Diagnostics dump"
    code, _ = launch(tmp_path, corpus, stall, "diagnostics.every_steps=3")
    assert code != 0 and RunFolder(str(tmp_path)).checkpoints.steps() == [3]
