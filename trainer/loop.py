"""The training loop. Every rank runs all of it."""

import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from ..data.order.stream import TrainingBatch
from .config.job import Job
from .distributed.engine import Engine
from .distributed.ranks import POLL_SECONDS, Ranks
from .errors import RunFailed
from .monitoring.diagnostics import Diagnostics
from .monitoring.metrics import Row
from .monitoring.spikes import SpikeDetector, measure_spike
from .run.context import Control, Stop
from .run.recorder import Lead
from .validation import Validator, as_tensor

DIVERGED = "the loss or gradient was not finite"
_MOST_SKIPS_IN_A_ROW = 5


def spread_batch(delivery: TrainingBatch | None, job: Job, ranks: Ranks) -> Tensor:
    """The lead's inputs and targets, (2, rows, context), on every rank."""
    batch = as_tensor(delivery.batch) if delivery else None
    if batch is not None and ranks.device.type == "cuda":
        batch = batch.pin_memory()  # a copy from pageable memory would wait for the optimizer
    return ranks.broadcast(batch, (2, job.batch_rows, job.data.context), torch.int32)


class Trainer:
    def __init__(
        self,
        job: Job,
        step: int,
        engine: Engine,
        validator: Validator,
        spikes: SpikeDetector,
        control: Control,
        lead: Lead | None,
    ) -> None:
        self._job, self._engine, self._ranks = job, engine, engine.ranks
        self._validator, self._spikes, self._control, self._lead = validator, spikes, control, lead
        self._diagnostics = Diagnostics(engine, validator, job.diagnostics.sequences)
        self._step = self._saved_step = step
        self._skips_in_a_row, self._has_dumped = 0, False

    def run(self) -> None:
        try:
            self._run()
        except Exception as error:
            if self._lead:
                self._lead.abandon(error)
            raise
        self._engine.close()
        reason = self._control.stop.name.lower().replace("_", " ")
        with self._time_for_storage():
            self._ranks.ask(self._lead, lambda lead: lead.close(self._step, reason))
        self._control.close()

    def _run(self) -> None:
        job, control, lead = self._job, self._control, self._lead
        if job.validates_at(self._step) and self._ranks.ask(lead, Lead.lacks_validation):
            self._validate()  # the last launch was stopped in the middle of it
        while self._step < job.train.steps:
            began = time.perf_counter()
            if not self._wait_for_batch():
                break
            waited = time.perf_counter() - began
            batch = spread_batch(lead.peek(0) if lead else None, job, self._ranks)
            self._step = step = self._step + 1
            row = {"skipped": True} if step in job.train.skip_steps else self._train_on(batch)
            if lead:
                lead.record_step(row, time.perf_counter() - began, waited)
            if job.dumps_at(step):
                self._dump()
            if job.validates_at(step):
                if job.saves_at(step) and not self._saved_step:
                    self._save_first()
                self._validate()
            if control.save_is_due or job.saves_at(step):
                self._save()
        self._save()
        self._wait_for_saver()

    def _wait_for_batch(self) -> bool:
        """Return once the lead has the next batch, or False if the run is to stop."""
        job, control, lead = self._job, self._control, self._lead
        if self._step >= (job.run.stop_at_step or math.inf):
            control.stop = max(control.stop, Stop.STEP_LIMIT)
        while not control.stop:
            delivery = lead.peek(POLL_SECONDS) if lead else None
            if control.agree(delivery is not None) and not control.stop:
                return True
            if control.save_is_due:  # the data may be a long time coming
                self._save()
        return False

    def _train_on(self, batch: Tensor) -> Row:
        job, step, engine, spikes = self._job, self._step, self._engine, self._spikes
        gradient, lr = engine.backward(batch), job.lr_schedule.lr(step)
        row: Row = {"loss": gradient.loss, "lr": lr, "grad_norm": gradient.norm}
        if spikes.is_spike(step, gradient):
            row["spike"] = True
            dump = measure_spike(engine, batch, gradient) if step in spikes.kept else None
            if self._lead:
                self._lead.record_spike(step, gradient, dump)
        if job.dumps_at(step):
            self._diagnostics.before_update()
        engine.update(gradient, lr)
        if gradient.is_finite:
            self._skips_in_a_row = 0
            return row
        self._skips_in_a_row += 1
        is_hopeless = self._skips_in_a_row >= (
            2 if step == job.train.steps else _MOST_SKIPS_IN_A_ROW
        )
        if self._lead and is_hopeless:
            self._lead.trouble = RunFailed(
                f"{DIVERGED} {self._skips_in_a_row} steps in a row; "
                "`slotstack branch` can skip batches or lower optimizer.lr"
            )
        return row | {"skipped": True}

    def _dump(self) -> None:
        if not self._has_dumped:
            self._save_first()
        dump = self._diagnostics.dump(self._step, keep_alive=self._control.agree)
        self._has_dumped = True
        if self._lead:
            self._lead.record_diagnostics(dump)

    def _save_first(self) -> None:
        """Finish a save before untried code runs, or a fault in it would undo every restart."""
        self._save()
        self._wait_for_saver()

    def _validate(self) -> None:
        measured = self._validator.measure(self._control.should_stop)
        if self._lead and measured:
            self._lead.record_validation(self._step, *measured)

    def _save(self) -> None:
        # Weights that give no finite gradient must not push the good checkpoints out.
        if self._step == self._saved_step or self._skips_in_a_row > 1:
            return
        self._wait_for_saver()
        self._saved_step = self._step
        if self._lead:
            self._lead.save(self._step, self._engine.state())
        else:
            for _ in self._engine.state():  # under ZeRO, each tensor is gathered from all ranks
                pass

    def _wait_for_saver(self) -> None:
        if not self._lead:
            while not self._control.agree():
                pass
            return
        saver = self._lead.saver
        with self._time_for_storage() as renew:
            while not self._control.agree(not saver.is_busy):
                saver.wait(POLL_SECONDS)
                if saver.has_progressed():  # a slow upload is no hang
                    renew()

    def _time_for_storage(self) -> AbstractContextManager[Callable[[], None]]:
        """Let a block wait out an outage of the storage, but not a write that never returns."""
        job = self._job
        return self._ranks.watchdog.deadline(job.run.hang_minutes + job.checkpoint.outage_minutes)
