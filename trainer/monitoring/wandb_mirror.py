"""wandb mirrors metrics.jsonl, on a thread where it can neither stall nor end training."""

import logging
import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any

from ...checkpoints.folder import Folder
from ...data.cache import cache_folder
from ..background import BackgroundWriter
from ..config.job import Job
from ..errors import printable
from .diagnostics import Dump
from .dumps import DIAGNOSTICS, SPIKES, read_dumps
from .metrics import Row, finite
from .spikes import largest_gradient

log = logging.getLogger(__name__)

_SPIKE_COLUMNS = ("step", "grad_norm", "usual_norm", "loss", "largest in", "worst sequence")


def new_run_id() -> str:
    return uuid.uuid4().hex[:16]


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
    """wandb gets one row for each step, once that row is complete.

    Each online launch first brings wandb's history level with the rows that it starts from.
    """

    def __init__(self, job: Job, folder: Folder) -> None:
        self._job, self._folder = job, folder
        warning = "wandb did not take something; metrics.jsonl has it all"
        self._writer = BackgroundWriter(warning, warns_once=True)
        self._end_service: Callable[[], object] = lambda: None
        self._run: Any = None
        self._last_sent = self._offset = 0  # wandb counts its own steps, so far ahead of ours
        self._dumps: dict[int, Dump] = {}  # diagnostics that wait for their rows, by step
        self._spikes: dict[int, Dump] = {}

    def start(self, run_id: str, rows: Sequence[Row], last: int, only_online: bool = False) -> None:
        """Open the run, whose rows are complete and final up to the step `last`."""
        rows = [row for row in rows if row["step"] <= last]

        def task() -> None:
            try:
                os.environ.setdefault("WANDB_SILENT", "true")
                mode = chosen_mode(self._job)
                if mode == "online" or (mode != "disabled" and not only_online):
                    self._open(run_id, mode, rows, last)
            except Exception as error:
                log.warning("wandb gave up, and training goes on without it: %s", error)

        self._writer.submit(task)

    def log(self, row: Row) -> None:
        """Send a row, unless wandb has its step."""
        self._submit(lambda: self._send(row))

    def add_diagnostics(self, dump: Dump) -> None:
        self._submit(lambda: self._dumps.update({dump["step"]: dump}))

    def add_spike(self, dump: Dump) -> None:
        self._submit(lambda: self._spikes.update({dump["step"]: finite(dump)}))

    def alert(self, title: str, text: str) -> None:
        self._submit(lambda: self._run.alert(title, printable(text), "WARN", wait_duration=600))

    def close(self, seconds: float, has_failed: bool, warning: str = "") -> None:
        self._submit(lambda: self._run.summary.update({"warning": printable(warning)}))
        self._submit(lambda: self._run.finish(exit_code=int(has_failed)))
        self._writer.submit(lambda: self._end_service())  # which `_open` may have yet to set
        if not self._writer.close(seconds):
            log.warning("wandb is behind; run the same command again to send the rest")

    def abandon(self) -> None:
        """Send no more, not even an exit code, as the wandb run is another launch's now."""
        self._writer.close(seconds=0)

    def _submit(self, task: Callable[[], object]) -> None:
        self._writer.submit(lambda: self._run and task())

    def _send(self, row: Row) -> None:
        step = row["step"]
        values = {key: value for key, value in row.items() if not isinstance(value, str)}
        dump = self._dumps.pop(step, None)
        if step > self._last_sent:
            with _only_warning():
                values |= self._spike_table(step) if step in self._spikes else {}
                values |= _diagnostics(dump) if dump else {}
            self._run.log(values, step=step + self._offset, commit=True)
            self._last_sent = step

    def _spike_table(self, until: int) -> Row:
        import wandb

        rows = [_spike_row(dump) for step, dump in self._spikes.items() if step <= until]
        return {"spikes": wandb.Table(columns=list(_SPIKE_COLUMNS), data=rows)}

    def _open(self, run_id: str, mode: Any, rows: Sequence[Row], last: int) -> None:
        import wandb

        self._end_service = wandb.teardown
        try:
            run = self._open_online(run_id, last) if mode == "online" else None
        except wandb.Error as error:
            log.warning("wandb could not be opened online: %s", error)
            run = None
        if run:
            log.info("wandb: %s", run.url)
        else:
            run, self._last_sent = self._init(run_id, mode="offline", resume="allow"), last
            log.info(
                "wandb is offline, and logs to %s. A launch that is logged in sends all that is "
                "missing, even if the run is finished",
                run.settings.sync_dir,
            )
        run.config.update(self._job.model_dump(), allow_val_change=True)
        run.define_metric("*", step_metric="step")
        self._run = run
        with _only_warning():
            self._spikes = self._stored(SPIKES, 0, last)
            self._dumps = self._stored(DIAGNOSTICS, self._last_sent, last)
        for row in rows:
            self._send(row)

    def _stored(self, kind: str, after: int, last: int) -> dict[int, Dump]:
        dumps = read_dumps(self._folder, kind, range(after + 1, last + 1))
        return {dump["step"]: dump for dump in dumps}

    def _open_online(self, first_id: str, last: int) -> Any:
        """Resume the run, and take back whatever it has of steps that will be trained again."""
        import wandb

        for number in count(1):
            run_id = first_id if number == 1 else f"{first_id}-{number}"
            try:
                run = self._init(run_id, mode="online", resume="allow")
                break
            except wandb.Error as error:
                if "deleted" not in str(error) or number == 20:  # its id can never be used again
                    raise
        self._last_sent = run.summary.get("step", 0)
        self._offset = run.summary.get("_step", 0) - self._last_sent
        if self._last_sent <= last:
            return run
        run.finish()
        try:
            run = self._init(
                run_id, mode="online", resume_from=f"{run_id}?_step={last + self._offset}"
            )
        except wandb.Error:
            log.info("wandb cannot rewind, so it keeps its rows up to step %d", self._last_sent)
            return self._init(run_id, mode="online", resume="allow")
        self._last_sent = last
        return run

    def _init(self, run_id: str, **options: Any) -> Any:
        import wandb

        job = self._job
        try:
            return wandb.init(
                id=run_id,
                name=job.name,
                project=job.wandb.project,
                entity=job.wandb.entity,
                group=job.wandb.group,
                dir=self._folder.local or cache_folder("wandb"),
                # Neither the console nor the command line, the git remote or the code is sent.
                settings=wandb.Settings(
                    console="off", x_disable_meta=True, disable_git=True, save_code=False
                ),
                **options,
            )
        except wandb.Error:
            wandb.teardown()  # or its service would go on holding the id
            raise


@contextmanager
def _only_warning() -> Iterator[None]:
    """Let no picture cost a row, as a later launch sends only what follows wandb's last."""
    try:
        yield
    except Exception as error:
        log.warning("wandb goes without a picture or a table: %s", error)


def _diagnostics(dump: Dump) -> Row:
    import wandb
    from PIL import Image

    from .plots import heat_maps, png

    row: Row = {"diagnostics/heat_maps": wandb.Image(Image.open(png(heat_maps(dump))))}
    if "rank_correlation" in dump:
        row["diagnostics/rank_correlation"] = dump["rank_correlation"]
    for key, first in (("slot_rms", 0), ("slot_gradient_rms", 0), ("value_overlap", 1)):
        row |= {f"{key}/{k}": value for k, value in enumerate(dump[key], first)}
    return row


def _spike_row(dump: Dump) -> list[Any]:
    worst = dump["worst_sequences"][0]["text"][:300]
    return [*(dump[key] for key in _SPIKE_COLUMNS[:4]), largest_gradient(dump), worst]
