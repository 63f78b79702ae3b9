"""wandb mirrors metrics.jsonl, on a thread where it can neither stall nor end training."""

import logging
import os
from collections.abc import Callable
from typing import Any

from ...checkpoints.folder import Folder
from ...data.cache import cache_folder
from ..background import BackgroundWriter
from ..config.job import Job
from .diagnostics import Dump
from .dumps import SPIKES, read_dumps
from .metrics import Row, finite
from .spikes import largest_gradient

log = logging.getLogger(__name__)


def chosen_mode(job: Job) -> Any:
    """Return wandb's mode. `auto` follows WANDB_MODE, and else is online if a key is at hand."""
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
    def __init__(self, job: Job, folder: Folder) -> None:
        self._job, self._folder = job, folder
        warning = "wandb did not take something; metrics.jsonl has it all"
        self._writer = BackgroundWriter(warning, warns_once=True)
        self._end_service: Callable[[], object] = lambda: None
        self._spike_rows: list[list[Any]] = []
        self._run: Any = None

    def start(self, run_id: str) -> None:
        def task() -> None:
            try:
                os.environ.setdefault("WANDB_SILENT", "true")
                if (mode := chosen_mode(self._job)) != "disabled":
                    self._open(run_id, mode)
            except Exception as error:
                log.warning("wandb gave up, and training goes on without it: %s", error)

        self._writer.submit(task)

    def log(self, row: Row) -> None:
        numbers = {key: value for key, value in row.items() if not isinstance(value, str)}
        self._submit(lambda run: run.log(numbers))

    def log_diagnostics(self, dump: Dump) -> None:
        def task(run: Any) -> None:
            import wandb
            from PIL import Image

            from .plots import heat_maps, png

            picture = wandb.Image(Image.open(png(heat_maps(dump))))
            row = {"step": dump["step"], "diagnostics/heat_maps": picture}
            if "rank_correlation" in dump:
                row["diagnostics/rank_correlation"] = dump["rank_correlation"]
            for key, first in (("slot_rms", 0), ("slot_gradient_rms", 0), ("value_overlap", 1)):
                row |= {f"{key}/{k}": value for k, value in enumerate(dump[key], first)}
            run.log(row)

        self._submit(task)

    def log_spike(self, dump: Dump) -> None:
        def task(run: Any) -> None:
            import wandb

            self._spike_rows.append(_spike_row(finite(dump)))
            table = wandb.Table(columns=list(_SPIKE_COLUMNS), data=self._spike_rows)
            run.log({"step": dump["step"], "spikes": table})

        self._submit(task)

    def alert(self, title: str, text: str) -> None:
        self._submit(lambda run: run.alert(title, text, level="WARN", wait_duration=600))

    def close(self, seconds: float, has_failed: bool) -> None:
        self._submit(lambda run: run.finish(exit_code=int(has_failed)))
        self._writer.submit(lambda: self._end_service())  # which `_open` may have yet to set
        self._writer.close(seconds)

    def _submit(self, task: Callable[[Any], object]) -> None:
        self._writer.submit(lambda: self._run and task(self._run))

    def _open(self, run_id: str, mode: Any) -> None:
        import wandb

        job, self._end_service = self._job, wandb.teardown
        self._spike_rows += map(_spike_row, read_dumps(self._folder, SPIKES))
        self._run = run = wandb.init(
            id=run_id,
            resume="allow" if mode == "online" else None,
            mode=mode,
            name=job.name,
            project=job.wandb.project,
            entity=job.wandb.entity,
            group=job.wandb.group,
            dir=self._folder.local or cache_folder("wandb"),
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


_SPIKE_COLUMNS = ("step", "grad_norm", "usual_norm", "loss", "largest in", "worst sequence")


def _spike_row(dump: Dump) -> list[Any]:
    worst = dump["worst_sequences"][0]["text"][:300]
    return [*(dump[key] for key in _SPIKE_COLUMNS[:4]), largest_gradient(dump), worst]
