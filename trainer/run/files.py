"""A launch keeps its run's small files in memory too, and writes any that is missing again."""

import time

from ..monitoring.dumps import DIAGNOSTICS, SPIKES, VALIDATION_FILE, DumpWriter, encoded, read_dump
from ..monitoring.metrics import METRICS_FILE, MetricsLog, Row
from ..monitoring.wandb_mirror import new_run_id
from .folder import RunFolder
from .start import Start


class RunFiles:
    """These are all of a run's files but its checkpoints and its status."""

    def __init__(self, folder: RunFolder, start: Start, notes: Row) -> None:
        """Write the files as they stood at the start's step."""
        self._folder, self._train = folder, start.job.train
        earlier = folder.notes(start.checkpoint) if start.checkpoint else {}
        self.notes = {"wandb_id": new_run_id()} | earlier | notes
        self._description = folder.describe(
            start.job, start.source.record, start.tokenizer, start.validation_set, self.notes
        )
        self._metrics = MetricsLog(folder, start.rows)
        self.rows = self._metrics.rows
        self._validation = self._stored_validation = read_dump(folder, VALIDATION_FILE)
        self.dumps = DumpWriter(folder)
        for kind in (DIAGNOSTICS, SPIKES):  # later ones are of steps that will be run again
            self.dumps.keep_only(kind, range(start.step + 1))
        self._clock = time.monotonic()

    def add_row(self, step: int, values: Row) -> None:
        """Add a step's row, with the tokens and seconds so far. Rows before it may be missing."""
        before, now = self.rows[-1] if self.rows else {}, time.monotonic()
        tokens = before.get("tokens", 0) + (step - before.get("step", 0)) * self._train.batch_tokens
        seconds, self._clock = before.get("elapsed_s", 0) + now - self._clock, now
        self._metrics.append(
            {"step": step, **values, "tokens": tokens, "elapsed_s": round(seconds, 3)}
        )

    def add_validation(self, step: int, values: Row, by_document: Row) -> None:
        if not self._row_of(step):
            self.add_row(step, {})
        self._metrics.amend(values)
        self._validation = {"step": step} | by_document
        self.dumps.submit(self._write_validation)

    def lacks_validation(self, step: int) -> bool:
        """Say whether the latest step has yet to be validated. The last needs its losses too."""
        has_losses = self._validation and self._validation["step"] == step
        return "val_loss" not in self._row_of(step) or (
            step == self._train.steps and not has_losses
        )

    def _row_of(self, step: int) -> Row:
        return self.rows[-1] if self.rows and self.rows[-1]["step"] == step else {}

    def copies(self) -> dict[str, bytes]:
        """Return the files that a checkpoint keeps copies of."""
        return self._description | {METRICS_FILE: self._metrics.content()}

    def publish(self) -> None:
        """Bring the folder up to date, after all that is being written."""
        self.dumps.wait()
        self._publish()

    def publish_in_background(self) -> None:
        if self.dumps.wait(0):  # or uploads would pile up on a slow link
            self.dumps.submit(self._publish)

    def _publish(self) -> None:
        self._metrics.publish()
        present = self._folder.names()
        for name in self._description.keys() - present:
            self._folder.write(name, self._description[name])
        if VALIDATION_FILE not in present:
            self._stored_validation = None
        self._write_validation()

    def _write_validation(self) -> None:
        if (losses := self._validation) and losses is not self._stored_validation:
            self._folder.write(VALIDATION_FILE, encoded(losses))
            self._stored_validation = losses
