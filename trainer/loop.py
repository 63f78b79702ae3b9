"""The training loop only schedules work. Every rank runs all of it."""

import logging
import time
from contextlib import nullcontext

from torch import Tensor

from .config.job import Job
from .distributed.engine import Gradient
from .distributed.ranks import Ranks
from .errors import Diverged, storage_errors
from .monitoring.diagnostics import Diagnostics
from .monitoring.metrics import Row, read_rows
from .monitoring.spikes import measure_spike
from .monitoring.wandb_mirror import WandbMirror
from .run.context import Run
from .run.folder import RunFolder
from .run.start import is_finished
from .run.status import current_status
from .validation import Validator

log = logging.getLogger(__name__)

_MOST_SKIPS_IN_A_ROW = 5
_WANDB_SECONDS = 300  # for a finished run to send what wandb lacks


def train(job: Job, ranks: Ranks | None = None, launched: float | None = None) -> None:
    """Start or resume a job, unless it is finished. Without `ranks`, it connects its own."""
    with nullcontext(ranks) if ranks else Ranks(job.run.hang_minutes) as ranks:
        if not ranks.run_on_rank0(lambda: _report_if_finished(job), may_be_slow=True):
            with Run(job, ranks, launched) as run:
                Trainer(run).train()


def _report_if_finished(job: Job) -> bool:
    with storage_errors(job.run.dir):
        if not is_finished(job, folder := RunFolder(job.run.dir)):
            return False
        log.info("%s is finished; there is nothing to train", job.run.dir)
        if run_id := folder.notes().get("wandb_id"):  # it may have been offline, or cut short
            warning, wandb = current_status(folder).warning, WandbMirror(job, folder)
            wandb.start(run_id, read_rows(folder), job.train.steps, only_online=True)
            wandb.close(_WANDB_SECONDS, has_failed=False, warning=warning)
        return True


class Trainer:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._validator = Validator(run.validation, run.tokenizer, run.engine.step_loss)
        self._diagnostics = Diagnostics(run.engine, self._validator, run.job.diagnostics.sequences)
        self._skips_in_a_row, self._has_dumped = 0, False

    def train(self) -> None:
        run, job = self._run, self._run.job
        run.save()  # if the checkpoint is one that the last launch could not upload
        if job.validates_at(run.step) and run.ranks.run_on_rank0(run.recorder.lacks_validation):
            self._validate()  # the last launch was stopped in the middle of it
        while run.step < job.train.steps:
            began = time.perf_counter()
            if (batch := run.next_batch()) is None:
                break
            row = {"skipped": True} if run.step in job.train.skip_steps else self._train_on(batch)
            run.recorder.record_step(run.batch, row, time.perf_counter() - began, run.data_wait)
            if job.dumps_at(run.step):
                self._dump()
            if job.validates_at(run.step):
                if job.saves_at(run.step) and not run.saved_step:
                    run.save(wait=True)  # or a fault in validation would undo every restart
                self._validate()
            if run.save_is_due or job.saves_at(run.step):
                run.save()
        run.save(wait=True)

    def _train_on(self, batch: Tensor) -> Row:
        run, step, engine = self._run, self._run.step, self._run.engine
        gradient, lr = engine.backward(batch), run.job.lr_schedule.lr(step)
        row: Row = {"loss": gradient.loss, "lr": lr, "grad_norm": gradient.norm}
        if spike := run.spikes.observe(step, gradient):
            row["spike"] = True
            dump = measure_spike(engine, batch, gradient) if step in run.spikes.kept else None
            run.recorder.record_spike(run.batch, spike, dump)
        if run.job.dumps_at(step):
            self._diagnostics.before_update()
        engine.update(gradient, lr)
        self._count_skips(gradient)
        return row if gradient.is_finite else row | {"skipped": True}

    def _count_skips(self, gradient: Gradient) -> None:
        run = self._run
        skips = self._skips_in_a_row = 0 if gradient.is_finite else self._skips_in_a_row + 1
        # Weights that give no finite gradient must not push the good checkpoints out.
        run.may_save = skips < 2
        if skips >= (2 if run.step == run.job.train.steps else _MOST_SKIPS_IN_A_ROW):
            run.error = Diverged(
                f"the loss or gradient was not finite {skips} steps in a row; "
                "`slotstack branch` can skip batches or lower optimizer.lr"
            )

    def _dump(self) -> None:
        run = self._run
        if not self._has_dumped:
            run.save(wait=True)  # or a fault in the dump would undo every restart
        run.recorder.record_diagnostics(self._diagnostics.dump(run.step))
        self._has_dumped = True

    def _validate(self) -> None:
        if measured := self._validator.measure(self._run.should_stop):
            self._run.recorder.record_validation(self._run.step, *measured)
