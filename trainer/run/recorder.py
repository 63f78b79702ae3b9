"""Rank 0 writes all that a run leaves behind. The other ranks make the same calls to no effect."""

import logging
import time
import uuid
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

from ...checkpoints.manifest import Manifest
from ...data.errors import Outage
from ...data.order.stream import TrainingBatch
from ..distributed.engine import Gradient
from ..distributed.hardware import peak_flops
from ..errors import Diverged, RunFailed, storage_errors
from ..monitoring.diagnostics import Dump
from ..monitoring.dumps import DIAGNOSTICS, SPIKES, DumpWriter
from ..monitoring.metrics import MetricsLog, Row, finite
from ..monitoring.progress import Progress
from ..monitoring.spikes import SpikeDetector, worst_sequences
from ..monitoring.wandb_mirror import WandbMirror
from .lock import RunLock
from .saver import SavedTensors, Saver
from .start import Start
from .status import Status

log = logging.getLogger(__name__)


class Recorder:
    """This recorder writes nothing. Every rank but 0 has one, and so does a replay."""

    def stop_requested(self) -> bool:
        return False

    def is_saving(self) -> bool:
        return False

    def save_is_due(self) -> bool:
        return False

    def lacks_validation(self) -> bool:
        return False

    def record_step(
        self, batch: TrainingBatch | None, values: Row, seconds: float, waited: float
    ) -> None:
        """Add a step's row to the metrics."""

    def record_validation(self, step: int, values: Row, by_document: Row) -> None:
        """Add validation figures to the latest row."""

    def record_diagnostics(self, dump: Dump) -> None:
        """Keep a dump."""

    def record_spike(
        self, batch: TrainingBatch | None, gradient: Gradient, dump: Dump | None
    ) -> None:
        """Report a spike. It comes without a dump if larger spikes have all that are kept."""

    def save(self, step: int, state: SavedTensors) -> None:
        """Start a save. Every rank goes through the state, as ZeRO gathers it from all."""
        for _ in state:
            pass

    def wait_for_save(self, seconds: float) -> bool:
        """Wait so long for the save, and return False if it has got no further."""
        return True

    def finish(self, step: int, stop_reason: str, error: Exception | None) -> None:
        """End the record after the last save, and raise whatever ended the run early."""
        if error:
            raise error


class FolderRecorder(Recorder):
    def __init__(
        self, stack: ExitStack, start: Start, lock: RunLock, spikes: SpikeDetector, notes: Row
    ) -> None:
        """Take the run folder, and put all that must be closed on a stack of its own."""
        job, folder, saved = start.job, start.folder, start.step or None
        self._job, self._folder, self._tokenizer = job, folder, start.tokenizer
        self._stack, self._lock, self._spikes = stack, lock, spikes
        self._source_fingerprint, self._cursor = start.source.record.fingerprint, start.order.cursor

        # wandb is closed last, so that the folder is free and its status final if that is slow.
        self._wandb, self._wandb_seconds, self._has_failed = WandbMirror(job, folder), 20, True
        stack.callback(lambda: self._wandb.close(self._wandb_seconds, self._has_failed))
        with storage_errors(folder.url):
            status = Status("running", start.step, job.train.steps, last_checkpoint=saved)
            stack.enter_context(lock.held(status))
            notes = {"wandb_id": uuid.uuid4().hex[:16]} | (folder.notes() if saved else {}) | notes
            folder.describe(job, start.source.record, self._tokenizer, notes)
            self._metrics = MetricsLog(folder, start.rows)
        self._dumps = DumpWriter(folder)
        stack.callback(self._dumps.close, seconds=5)
        for kind in (DIAGNOSTICS, SPIKES):  # later ones are of steps that will be run again
            self._dumps.keep_only(kind, range(start.step + 1))
        lock.every_minute = self._publish_in_background
        self._saver = Saver(
            folder.checkpoints,
            job.checkpoint,
            saved,
            before_writing=self._publish,  # no checkpoint is ahead of the record
            on_saved=lambda step: lock.update(last_checkpoint=step),
        )
        stack.callback(self._saver.close)
        self._update_status({key: value for row in start.rows for key, value in row.items()})
        self._wandb.start(notes["wandb_id"])
        self._progress = Progress(start.step, job.train.steps, job.train.batch_tokens)
        stack.callback(self._progress.close)
        peak = peak_flops(notes["device"])
        self._peak_tokens_per_s = peak and peak * notes["ranks"] / notes["flops_per_token"]
        self._clock = time.monotonic()

    def stop_requested(self) -> bool:
        return self._lock.stop_requested

    def is_saving(self) -> bool:
        return self._saver.is_busy

    def save_is_due(self) -> bool:
        return self._saver.is_due_by_clock()

    def lacks_validation(self) -> bool:
        return not any("val_loss" in row for row in self._metrics.rows[-1:])

    def record_step(
        self, batch: TrainingBatch | None, values: Row, seconds: float, waited: float
    ) -> None:
        assert batch
        self._cursor = batch.cursor_after
        step, batch_tokens, now = batch.step, self._job.train.batch_tokens, time.monotonic()
        before = self._metrics.rows[-1] if self._metrics.rows else {}
        row = {"step": step, **values, "batch_hash": batch.batch_hash}
        row["tokens"] = before.get("tokens", (step - 1) * batch_tokens) + batch_tokens
        row["elapsed_s"] = round(before.get("elapsed_s", 0) + now - self._clock, 3)
        self._clock = now
        if "loss" in values:  # a batch that the job skips has no speed
            row["tokens_per_s"] = round(batch_tokens / seconds, 1)
            row["data_wait_s"] = round(waited, 4)
            if self._peak_tokens_per_s:
                row["mfu"] = round(batch_tokens / seconds / self._peak_tokens_per_s, 4)
        self._metrics.append(row)
        self._wandb.log(row)
        self._progress.show_step(row)
        self._update_status(finite(row), seconds_left=self._progress.seconds_left(step))

    def record_validation(self, step: int, values: Row, by_document: Row) -> None:
        self._dumps.write_validation({"step": step} | by_document)
        if self._metrics.rows:
            self._metrics.amend(values)
            self._update_status(self._metrics.rows[-1])
        self._wandb.log({"step": step} | values)
        self._progress.show_validation({"step": step} | values)

    def record_diagnostics(self, dump: Dump) -> None:
        self._dumps.write(DIAGNOSTICS, dump)
        self._wandb.log_diagnostics(dump)

    def record_spike(
        self, batch: TrainingBatch | None, gradient: Gradient, dump: Dump | None
    ) -> None:
        assert batch
        step, usual = batch.step, self._spikes.usual_norm
        if gradient.is_finite:
            text = f"step {step}: a gradient spike, {gradient.norm:.3g} against a usual {usual:.3g}"
        else:
            text = f"step {step} was skipped: its loss or gradient is not finite"
        log.warning("%s", text)
        self._wandb.alert("Gradient spike", text)
        if dump:
            worst = worst_sequences(dump["sequence_losses"], batch, self._tokenizer)
            dump = {"step": step, "usual_norm": usual, **dump, "worst_sequences": worst}
            self._dumps.write(SPIKES, dump)
            self._dumps.keep_only(SPIKES, set(self._spikes.kept))
            self._wandb.log_spike(dump)

    def save(self, step: int, state: SavedTensors) -> None:
        manifest = Manifest(
            step=step,
            job=self._job.model_dump(),
            cursor=asdict(self._cursor),
            vocab_size=self._tokenizer.vocab_size,
            source_fingerprint=self._source_fingerprint,
            tokenizer_fingerprint=self._tokenizer.fingerprint,
            permanent=self._job.is_milestone(step),
        )
        self._saver.save(manifest, state, replay_step=self._spikes.worst_step)

    def wait_for_save(self, seconds: float) -> bool:
        return self._saver.wait(seconds)

    def finish(self, step: int, stop_reason: str, error: Exception | None) -> None:
        saver = self._saver
        if failure := saver.failure or saver.attempt(self._publish, "storage"):
            kind = Outage if isinstance(failure, Outage) else RunFailed
            error = kind(f"could not save step {step}: {failure}")
        if error:
            where = f"from step {saver.saved_step}" if saver.saved_step else "from the start"
            error = type(error)(f"{error}. The run can be resumed {where}")
            state, message = ("stopped" if isinstance(error, Outage) else "failed"), str(error)
            self._wandb.alert("The run has ended early", message)
        elif step < self._job.train.steps or self.lacks_validation():
            state = "stopped"
            message = f"stopped at step {step} ({stop_reason}); run the same command to resume"
        else:
            state, message = "done", f"done: {step} steps, in {self._folder.url}"
        self._lock.update(state=state, message=message, diverged=isinstance(error, Diverged))
        # Whoever sent a signal will not wait long.
        self._wandb_seconds, self._has_failed = 5 if stop_reason == "signal" else 30, bool(error)
        self._stack.close()
        if error:
            raise error
        log.info("%s", message)

    def _publish(self) -> None:
        self._dumps.wait()
        self._metrics.publish()

    def _publish_in_background(self) -> None:
        if self._dumps.wait(0):  # or uploads would pile up on a slow link
            self._dumps.submit(self._metrics.publish)

    def _update_status(self, row: Row, **values: Any) -> None:
        shown = ("step", "loss", "val_loss", "tokens_per_s")
        self._lock.update(**{key: row[key] for key in shown if key in row}, **values)
