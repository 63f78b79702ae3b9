"""What only rank 0 does: it reads the data, and it writes everything that a run leaves behind."""

import logging
import time
import uuid
from dataclasses import asdict
from typing import Any

from ..checkpoints.manifest import Manifest
from ..data.cache import cache_folder
from ..data.errors import DataError, Outage
from ..data.reader import Reader
from ..data.stream import Delivery
from .errors import RunFailed, storage_errors
from .metrics import MetricsLog, Row
from .progress import Progress
from .saver import Saver, State
from .start import Start
from .status import Status
from .tenancy import Tenancy
from .wandb_mirror import WandbMirror

log = logging.getLogger(__name__)


class Lead:
    def __init__(self, start: Start, tenancy: Tenancy, reader: Reader, notes: Row) -> None:
        """Takes the run folder. Up to here, a launch has written nothing."""
        job, folder, saved = start.job, start.folder, start.step or None
        self.job, self.folder, self.tokenizer = job, folder, start.tokenizer
        self.tenancy, self._reader = tenancy, reader
        self.trouble: Exception | None = None  # what ends the run once it has saved
        self._source_fingerprint = start.source.record.fingerprint
        self._cursor = start.order.cursor
        self._delivery: Delivery | None = None

        with storage_errors(folder.url):
            tenancy.claim(Status("running", start.step, job.train.steps, last_checkpoint=saved))
            notes = {"wandb_id": uuid.uuid4().hex[:16]} | (folder.notes() if saved else {}) | notes
            folder.describe(job, start.source.record, self.tokenizer, notes)
            self.metrics = MetricsLog(folder, start.rows)
        tenancy.start_beating(self.metrics.publish)
        self.saver = Saver(
            folder.checkpoints,
            job.checkpoint,
            saved,
            before_writing=self.metrics.publish,  # no checkpoint is ahead of the metrics
            on_saved=lambda step: tenancy.update(last_checkpoint=step),
        )
        self._update_status({key: value for row in start.rows for key, value in row.items()})
        self._wandb = WandbMirror(job, notes["wandb_id"], folder.local or cache_folder("wandb"))
        self._progress = Progress(start.step, job.train.steps, job.train.batch_tokens)
        self._clock = time.monotonic()

    def peek(self, timeout: float) -> Delivery | None:
        """The next step's batch, if it comes in time."""
        if not self._delivery and not self.trouble:
            try:
                self._delivery = self._reader.next_batch(timeout)
            except (DataError, Outage) as error:
                self.trouble = error
            except RuntimeError as error:
                self.trouble = RunFailed(str(error))
        return self._delivery

    def record_step(self, row: Row) -> None:
        assert self._delivery
        delivery, self._delivery = self._delivery, None
        self._cursor = delivery.cursor_after
        before = self.metrics.rows[-1] if self.metrics.rows else {}
        batch_tokens, now = self.job.train.batch_tokens, time.monotonic()
        self.metrics.append(
            row
            | {
                "tokens": before.get("tokens", (delivery.step - 1) * batch_tokens) + batch_tokens,
                "elapsed_s": round(before.get("elapsed_s", 0) + now - self._clock, 3),
                "batch_hash": delivery.batch_hash,
            }
        )
        self._clock = now
        row = self.metrics.rows[-1]
        self._wandb.log(row.copy())
        self._progress.show_step(row)
        self._update_status(row, seconds_left=self._progress.seconds_left(row["step"]))

    def record_validation(self, step: int, values: Row) -> None:
        if self.metrics.rows:
            self.metrics.amend(values)
            self._update_status(self.metrics.rows[-1])
        self._wandb.log({"step": step} | values)
        self._progress.show_validation({"step": step} | values)

    def _update_status(self, row: Row, **values: Any) -> None:
        shown = ("step", "loss", "val_loss", "tokens_per_s")
        self.tenancy.update(**{key: row[key] for key in shown if key in row}, **values)

    def lacks_validation(self) -> bool:
        """Whether the latest step has no val_loss."""
        return not any("val_loss" in row for row in self.metrics.rows[-1:])

    def save(self, step: int, state: State) -> None:
        job = self.job
        manifest = Manifest(
            step=step,
            job=job.model_dump(),
            cursor=asdict(self._cursor),
            vocab_size=self.tokenizer.vocab_size,
            source_fingerprint=self._source_fingerprint,
            tokenizer_fingerprint=self.tokenizer.fingerprint,
            permanent=job.is_milestone(step),
        )
        self.saver.save(manifest, state)

    def abandon(self, error: Exception) -> None:
        """After a crash, as when another rank has died. A save in flight may still land."""
        self.saver.wait(seconds=20)
        cause = f"{type(error).__name__}: {str(error).strip()[:200]}"
        self.tenancy.release(state="failed", message=cause, seconds_left=None)

    def close(self, step: int, stop_reason: str) -> None:
        """After the last save. Raises what ended the run, if anything went wrong."""
        self._reader.close()
        self._progress.close()
        error, saved = self.trouble, self.saver.saved_step
        if failure := self.saver.failure or self.saver.attempt(self.metrics.publish, "storage"):
            kind = Outage if isinstance(failure, Outage) else RunFailed
            error = kind(f"could not save step {step}: {failure}")
        if error:
            where = f"from step {saved}" if saved else "from the start"
            error = type(error)(f"{error}. The run can be resumed {where}")
            state, message = ("stopped" if isinstance(error, Outage) else "failed"), str(error)
        elif step < self.job.train.steps or self.lacks_validation():
            state = "stopped"
            message = f"stopped at step {step} ({stop_reason}); run the same command to resume"
        else:
            state, message = "done", f"done: {step} steps, in {self.folder.url}"
        self.tenancy.release(state=state, message=message, seconds_left=None)
        self._wandb.close(seconds=5 if stop_reason == "signal" else 60)
        if error:
            raise error
        log.info("%s", message)
