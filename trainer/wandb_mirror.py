"""wandb as a mirror of metrics.jsonl, on a thread where it can neither stall nor end training."""

import logging
import os
import queue
import threading
from pathlib import Path
from typing import Any

from .metrics import Row
from .settings import Job

log = logging.getLogger(__name__)


def chosen_mode(job: Job) -> Any:
    """`auto` follows WANDB_MODE, and else is online where a key is at hand."""
    mode = os.environ.get("WANDB_MODE") if job.wandb.mode == "auto" else job.wandb.mode
    if mode not in (None, "", "online"):
        return mode
    import wandb

    if wandb.login(prompt=False, verify=False):
        return "online"
    if mode == "online":
        log.warning("wandb is not logged in, so it logs offline; run `wandb login`")
    return "offline"


class WandbMirror:
    def __init__(self, job: Job, run_id: str, folder: Path) -> None:
        self._rows: queue.SimpleQueue[Row | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, args=(job, run_id, folder), daemon=True)
        self._thread.start()

    def log(self, row: Row) -> None:
        if self._thread.is_alive():
            self._rows.put(row)

    def close(self, seconds: float) -> None:
        self._rows.put(None)
        self._thread.join(seconds)

    def _serve(self, job: Job, run_id: str, folder: Path) -> None:
        try:
            os.environ.setdefault("WANDB_SILENT", "true")
            if (mode := chosen_mode(job)) != "disabled":
                self._mirror(job, run_id, folder, mode)
        except Exception as error:
            log.warning("wandb gave up, and training goes on without it: %s", error)

    def _mirror(self, job: Job, run_id: str, folder: Path, mode: Any) -> None:
        import wandb

        run = wandb.init(
            id=run_id,
            resume="allow" if mode == "online" else None,
            mode=mode,
            name=job.name,
            project=job.wandb.project,
            entity=job.wandb.entity,
            group=job.wandb.group,
            dir=folder,
            # Neither the console nor the command line, the git remote or the code is sent.
            settings=wandb.Settings(
                console="off", x_disable_meta=True, disable_git=True, save_code=False
            ),
        )
        run.config.update(job.model_dump(), allow_val_change=True)
        # wandb drops a row whose own step goes back, as it does after a resume. Ours may.
        run.define_metric("*", step_metric="step")
        if mode == "online":
            log.info("wandb: %s", run.url)
        while (row := self._rows.get()) is not None:
            run.log({key: value for key, value in row.items() if not isinstance(value, str)})
        run.finish()
        wandb.teardown()
