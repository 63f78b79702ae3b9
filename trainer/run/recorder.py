"""What only rank 0 does: it reads the data, and it writes everything that a run leaves behind."""

import logging
import time
import uuid
from dataclasses import asdict
from typing import Any

from ...checkpoints.manifest import Manifest
from ...data.errors import DataError, Outage
from ...data.loader import Loader
from ...data.order.stream import TrainingBatch
from ..distributed.engine import Gradient
from ..distributed.hardware import peak_flops
from ..errors import RunFailed, storage_errors
from ..monitoring.diagnostics import Dump
from ..monitoring.dumps import DIAGNOSTICS, SPIKES, DumpWriter
from ..monitoring.metrics import MetricsLog, Row, finite
from ..monitoring.progress import Progress
from ..monitoring.spikes import SpikeDetector, worst_sequences
from ..monitoring.wandb_mirror import WandbMirror
from .lock import RunLock
from .saver import Saver, State
from .start import Start
from .status import Status

log = logging.getLogger(__name__)


class Lead:
    def __init__(
        self, start: Start, lock: RunLock, reader: Loader, spikes: SpikeDetector, notes: Row
    ) -> None:
        """Takes the run folder. Up to here, a launch has written nothing."""
        job, folder, saved = start.job, start.folder, start.step or None
        self.job, self.folder, self.tokenizer = job, folder, start.tokenizer
        self.lock, self._reader, self._spikes = lock, reader, spikes
        self.trouble: Exception | None = None  # what ends the run once it has saved
        self._source_fingerprint = start.source.record.fingerprint
        self._cursor = start.order.cursor
        self._delivery: TrainingBatch | None = None

        with storage_errors(folder.url):
            lock.claim(Status("running", start.step, job.train.steps, last_checkpoint=saved))
            notes = {"wandb_id": uuid.uuid4().hex[:16]} | (folder.notes() if saved else {}) | notes
            folder.describe(job, start.source.record, self.tokenizer, notes)
            self.metrics = MetricsLog(folder, start.rows)
        self._dumps = DumpWriter(folder)
        for kind in (DIAGNOSTICS, SPIKES):  # later ones are of steps that will be run again
            self._dumps.keep_only(kind, range(start.step + 1))
        lock.start_beating(self.metrics.publish)
        self.saver = Saver(
            folder.checkpoints,
            job.checkpoint,
            saved,
            before_writing=self._publish,  # no checkpoint is ahead of the record
            on_saved=lambda step: lock.update(last_checkpoint=step),
        )
        self._update_status({key: value for row in start.rows for key, value in row.items()})
        self._wandb = WandbMirror(job, notes["wandb_id"], folder)
        self._progress = Progress(start.step, job.train.steps, job.train.batch_tokens)
        peak = peak_flops(notes["device"])
        self._peak_tokens_per_s = peak and peak * notes["ranks"] / notes["flops_per_token"]
        self._clock = time.monotonic()

    def peek(self, timeout: float) -> TrainingBatch | None:
        """The next step's batch, if it comes in time."""
        if not self._delivery and not self.trouble:
            try:
                self._delivery = self._reader.next_batch(timeout)
            except (DataError, Outage) as error:
                self.trouble = error
            except RuntimeError as error:
                self.trouble = RunFailed(str(error))
        return self._delivery

    def record_step(self, values: Row, seconds: float, waited: float) -> None:
        assert self._delivery
        delivery, self._delivery = self._delivery, None
        self._cursor = delivery.cursor_after
        step, batch_tokens, now = delivery.step, self.job.train.batch_tokens, time.monotonic()
        before = self.metrics.rows[-1] if self.metrics.rows else {}
        row = {"step": step, **values, "batch_hash": delivery.batch_hash}
        row["tokens"] = before.get("tokens", (step - 1) * batch_tokens) + batch_tokens
        row["elapsed_s"] = round(before.get("elapsed_s", 0) + now - self._clock, 3)
        self._clock = now
        if "loss" in values:  # a batch that the job passes over has no speed
            row |= {
                "tokens_per_s": round(batch_tokens / seconds, 1),
                "data_wait_s": round(waited, 4),
            }
            if self._peak_tokens_per_s:
                row["mfu"] = round(batch_tokens / seconds / self._peak_tokens_per_s, 4)
        self.metrics.append(row)
        self._wandb.log(row)
        self._progress.show_step(row)
        self._update_status(finite(row), seconds_left=self._progress.seconds_left(step))

    def record_validation(self, step: int, values: Row, by_document: Row) -> None:
        self._dumps.write_validation({"step": step} | by_document)
        if self.metrics.rows:
            self.metrics.amend(values)
            self._update_status(self.metrics.rows[-1])
        self._wandb.log({"step": step} | values)
        self._progress.show_validation({"step": step} | values)

    def record_diagnostics(self, dump: Dump) -> None:
        self._dumps.write(DIAGNOSTICS, dump)
        self._wandb.log_diagnostics(dump)

    def record_spike(self, step: int, gradient: Gradient, measured: Dump | None) -> None:
        """Before the step is recorded. `measured` is None if larger spikes have all the dumps."""
        assert self._delivery
        usual = self._spikes.usual_norm
        if gradient.is_finite:
            text = f"step {step}: a gradient spike, {gradient.norm:.3g} against a usual {usual:.3g}"
        else:
            text = f"step {step} was skipped: its loss or gradient is not finite"
        log.warning("%s", text)
        self._wandb.alert("Gradient spike", text)
        if measured:
            worst = worst_sequences(measured["sequence_losses"], self._delivery, self.tokenizer)
            dump = {"step": step, "usual_norm": usual, **measured, "worst_sequences": worst}
            self._dumps.write(SPIKES, dump)
            self._dumps.keep_only(SPIKES, set(self._spikes.kept))
            self._wandb.log_spike(dump)

    def _publish(self) -> None:
        self._dumps.flush()
        self.metrics.publish()

    def _update_status(self, row: Row, **values: Any) -> None:
        shown = ("step", "loss", "val_loss", "tokens_per_s")
        self.lock.update(**{key: row[key] for key in shown if key in row}, **values)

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
        self.saver.save(manifest, state, replay_step=self._spikes.worst_step)

    def abandon(self, error: Exception) -> None:
        """After a crash, as when another rank has died. A save in flight may still land."""
        self.saver.wait(seconds=20)
        cause = f"{type(error).__name__}: {str(error).strip()[:200]}"
        self.lock.release(state="failed", message=cause, seconds_left=None)

    def close(self, step: int, stop_reason: str) -> None:
        """After the last save. Raises what ended the run, if anything went wrong."""
        self._reader.close()
        self._progress.close()
        error, saved = self.trouble, self.saver.saved_step
        if failure := self.saver.failure or self.saver.attempt(self._publish, "storage"):
            kind = Outage if isinstance(failure, Outage) else RunFailed
            error = kind(f"could not save step {step}: {failure}")
        if error:
            where = f"from step {saved}" if saved else "from the start"
            error = type(error)(f"{error}. The run can be resumed {where}")
            state, message = ("stopped" if isinstance(error, Outage) else "failed"), str(error)
            self._wandb.alert("The run has ended early", message)
        elif step < self.job.train.steps or self.lacks_validation():
            state = "stopped"
            message = f"stopped at step {step} ({stop_reason}); run the same command to resume"
        else:
            state, message = "done", f"done: {step} steps, in {self.folder.url}"
        self.lock.release(state=state, message=message, seconds_left=None)
        self._wandb.close(seconds=5 if stop_reason == "signal" else 30)
        if error:
            raise error
        log.info("%s", message)
