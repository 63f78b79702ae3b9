"""The training loop. Every rank runs all of it."""

import logging
import math
import time

import numpy as np
import torch
from torch import Tensor

from .control import POLL_SECONDS, Control, Stop
from .engine import Engine
from .errors import RunFailed
from .lead import Lead
from .ranks import Ranks
from .settings import Job
from .validation import Validator

log = logging.getLogger(__name__)

_MOST_SKIPS_IN_A_ROW = 5


class Trainer:
    def __init__(
        self,
        job: Job,
        step: int,
        ranks: Ranks,
        lead: Lead | None,
        engine: Engine,
        validator: Validator,
        control: Control,
        peak_tokens_per_s: float | None,
    ) -> None:
        self._job, self._ranks, self._lead = job, ranks, lead
        self._engine, self._validator, self._control = engine, validator, control
        self._peak_tokens_per_s = peak_tokens_per_s
        self._step = self._saved_step = step
        self._skips_in_a_row = 0

    def run(self) -> None:
        try:
            self._run()
        except Exception as error:
            if self._lead:
                self._lead.abandon(error)
            raise
        self._finish()

    def _run(self) -> None:
        job, control = self._job, self._control
        if self._validation_is_due() and self._ranks.ask(self._lead, Lead.lacks_validation):
            self._validate()  # the last launch was stopped in the middle of it
        while self._step < job.train.steps and self._train_step():
            if self._validation_is_due():
                self._validate()
            step = self._step
            if (
                control.save_is_due
                or step % job.checkpoint.every_steps == 0
                or job.is_milestone(step)
            ):
                self._save()
        self._save()
        self._wait_for_saver()

    def _train_step(self) -> bool:
        """False if the run is to stop instead."""
        began = time.perf_counter()
        if (batch := self._next_batch()) is None:
            return False
        waited = time.perf_counter() - began
        self._step += 1
        lr = self._job.lr_schedule.lr(self._step)
        my_loss, norm_tensor = self._engine.step(batch[0], batch[1], lr)
        loss = self._ranks.reduce([my_loss.item()])[0] / self._ranks.count
        norm = norm_tensor.item()
        speed = self._job.train.batch_tokens / (time.perf_counter() - began)
        row = {"step": self._step, "loss": loss, "lr": lr, "grad_norm": norm}
        row |= {"tokens_per_s": round(speed, 1), "data_wait_s": round(waited, 4)}
        if self._peak_tokens_per_s:
            row["mfu"] = round(speed / self._peak_tokens_per_s, 4)
        self._skips_in_a_row = 0 if math.isfinite(norm) else self._skips_in_a_row + 1
        if self._lead:
            self._lead.record_step(row | ({"skipped": True} if self._skips_in_a_row else {}))
            if self._skips_in_a_row:
                log.warning("step %d was skipped: its gradient is not finite", self._step)
            if self._skips_in_a_row >= _MOST_SKIPS_IN_A_ROW:
                self._lead.trouble = RunFailed(
                    f"the gradient was not finite {self._skips_in_a_row} steps in a row; "
                    "`slotstack branch` can go on with a lower optimizer.lr"
                )
        return True

    def _next_batch(self) -> Tensor | None:
        """Inputs and targets, (2, rows, context), on every rank."""
        control, lead = self._control, self._lead
        if self._step >= (self._job.run.stop_at_step or math.inf):
            control.stop = max(control.stop, Stop.STEP_LIMIT)
        while not control.stop:
            delivery = lead.peek(POLL_SECONDS) if lead else None
            if control.agree(delivery is not None) and not control.stop:
                rows = delivery and np.stack([delivery.batch.inputs, delivery.batch.targets])
                return self._ranks.spread(
                    None if rows is None else torch.from_numpy(rows),
                    (2, self._job.batch_rows, self._job.data.context),
                    torch.int32,
                )
            if control.save_is_due:  # the data may be a long time coming
                self._save()
        return None

    def _validation_is_due(self) -> bool:
        job, step = self._job, self._step
        return step > 0 and (step % job.validation.every_steps == 0 or step == job.train.steps)

    def _validate(self) -> None:
        values = self._validator.measure(self._control.should_stop)
        if self._lead and values:
            self._lead.record_validation(self._step, values)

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
        saver = self._lead and self._lead.saver
        while not self._control.agree(bool(saver and not saver.is_busy)):
            if saver:
                saver.wait(POLL_SECONDS)

    def _finish(self) -> None:
        reason = self._control.stop.name.lower().replace("_", " ")
        self._control.close()
        self._engine.close()
        self._ranks.ask(self._lead, lambda lead: lead.close(self._step, reason))
