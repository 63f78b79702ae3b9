"""`slotstack status` and `slotstack stop` reach a run through its folder, and need no torch."""

from datetime import timedelta

from ...checkpoints.folder import Folder
from ...trainer.errors import JobError, storage_errors
from ...trainer.run.status import STOP_FILE, Status, current_status


def status_of(run: str) -> Status:
    with storage_errors(run):
        return current_status(Folder(run))


def describe(status: Status) -> str:
    is_running = status.state == "running"
    facts = {
        "state": status.state,
        "step": f"{status.step:,} of {status.steps:,}",
        "loss": status.loss and f"{status.loss:.4f}",
        "val_loss": status.val_loss and f"{status.val_loss:.4f}",
        "speed": status.tokens_per_s and f"{status.tokens_per_s:,.0f} tokens/s",
        "time left": is_running and timedelta(seconds=round(status.seconds_left or 0)),
        "last checkpoint": status.last_checkpoint or "none",
        "note": status.state != "done" and status.message,
        "warning": status.warning,
    }
    return "\n".join(f"{name:<16}{value}" for name, value in facts.items() if value)


def request_stop(run: str) -> None:
    if (state := status_of(run).state) != "running":
        raise JobError(f"{run} is not running: its state is {state}")
    with storage_errors(run):
        Folder(run).write(STOP_FILE, b"")
