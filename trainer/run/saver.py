"""The saver writes in the background, so that training waits only for a copy into host memory."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial

import torch
from torch import Tensor

from ...checkpoints.manifest import Manifest
from ...checkpoints.store import TENSOR_FILES, Checkpoint
from ...data.errors import Outage
from ...data.network import retry
from ..background import BackgroundWriter
from ..config.job import CheckpointSettings
from ..errors import RunFailed, TakenOver
from .folder import RunFolder

log = logging.getLogger(__name__)

SavedTensors = Iterable[tuple[str, str, Tensor]]

# Saves are about one interval apart, so the one that passes this is about two after the last good.
_LAST_CHANCE_INTERVALS = 1.5


class Saver:
    """A saver also bounds the work that is unsaved.

    Training goes on after one failed save. It waits for the save at about two intervals, and if
    that fails too, the run has to stop.
    """

    def __init__(
        self,
        folder: RunFolder,
        settings: CheckpointSettings,
        step: int,
        saved_step: int | None,
        on_saved: Callable[[int], None],
        on_failure: Callable[[str], None],
    ) -> None:
        """Begin at a step. It is past `saved_step` if it comes from this machine's unsent copy."""
        self._taken_up_step, self._saved_step = step, saved_step
        self._unsent_step: int | None = None  # of the copy on this machine, if an upload failed
        self.failure: Exception | None = None  # of the latest attempt
        self.is_last_chance = False  # whether the latest save is the one at the bound
        self._folder, self._store, self._settings = folder, folder.checkpoints, settings
        self._on_saved, self._on_failure = on_saved, on_failure
        self._snapshot: dict[str, dict[str, Tensor]] = {file: {} for file in TENSOR_FILES}
        self._writer = BackgroundWriter("could not tidy up after a save")
        self._give_up = threading.Event()
        self._began = self._good_began = time.monotonic()
        self._uploaded = 0

    @property
    def is_busy(self) -> bool:
        return not self._writer.wait(0)

    @property
    def has_lost_last_chance(self) -> bool:
        return self.is_last_chance and not self.is_busy and bool(self.failure)

    def error(self) -> Exception | None:
        """Return the error that ends the launch, if the latest save has failed."""
        kind = Outage if isinstance(self.failure, Outage) else RunFailed
        return self.failure and kind(f"could not save step {self._step}: {self.failure}")

    def resume_point(self) -> str:
        stored = f"from step {self._saved_step}" if self._saved_step else "from the start"
        unsent = self._unsent_step
        return f"from step {unsent} on this machine, and {stored} elsewhere" if unsent else stored

    def is_due_by_clock(self) -> bool:
        """Say whether it is time to save. A slow upload defers that, and a failing one does not."""
        is_time = time.monotonic() - self._began > 60 * self._settings.every_minutes
        return is_time and (not self.is_busy or bool(self.failure and not self.is_last_chance))

    def give_way(self) -> None:
        """Stop retrying the save in flight, as a newer one is about to take its place."""
        self._give_up.set()

    def save(
        self,
        manifest: Manifest,
        state: SavedTensors,
        record: Mapping[str, bytes],
        replay_step: int | None,
    ) -> None:
        """Copy the state and start writing it. The last save must be over, as there is one copy."""
        assert not self.is_busy
        for file, name, tensor in state:
            if name not in self._snapshot[file]:  # then kept: new pages cost more than the copy
                self._snapshot[file][name] = torch.empty(tensor.shape, dtype=tensor.dtype)
            self._snapshot[file][name].copy_(tensor)
        self._step, self._began = manifest.step, time.monotonic()
        intervals = max(
            (manifest.step - (self._saved_step or 0)) / self._settings.every_steps,
            (self._began - self._good_began) / (60 * self._settings.every_minutes),
        )
        self.is_last_chance = bool(self.failure) and intervals > _LAST_CHANCE_INTERVALS
        self._give_up.clear()
        checkpoint = Checkpoint(manifest, self._snapshot, record)
        self._writer.submit(partial(self._write, checkpoint, replay_step))

    def close(self) -> None:
        self.give_way()
        self._writer.close(seconds=20)  # after a crash, a save in flight may still land

    def wait(self, seconds: float) -> bool:
        """Wait so long for the save, and say whether more has been uploaded since the last wait."""
        self._writer.wait(seconds)
        before, self._uploaded = self._uploaded, self._store.uploaded.value
        return self._uploaded != before

    def _write(self, checkpoint: Checkpoint, replay_step: int | None) -> None:
        step, has_failed = checkpoint.manifest.step, False

        def attempt() -> None:
            nonlocal has_failed
            try:
                self._store.write(checkpoint, last_good=self._saved_step)
            except Exception as error:
                self.failure = error
                if not has_failed and not isinstance(error, TakenOver):
                    has_failed = True
                    self._keep_unsent(checkpoint)  # at once, as a kill may cut the retries short
                    self._on_failure(f"could not save step {step}: {error}")
                raise

        try:
            retry(attempt, "the run's storage", self._settings.outage_minutes, self._give_up)
        except Exception as error:  # the last good checkpoint stands, and the next save may work
            self.failure = error
            return
        self._saved_step, self._good_began = step, self._began
        self.failure = self._unsent_step = None
        self._on_saved(step)
        self._store.prune(step, self._settings.keep, replay_step)
        if unsent := self._folder.unsent:
            unsent.clear()

    def _keep_unsent(self, checkpoint: Checkpoint) -> None:
        if unsent := self._folder.unsent:
            step = checkpoint.manifest.step
            try:
                if step != self._taken_up_step:  # writing that anew would first remove it
                    unsent.write(checkpoint)
                self._unsent_step = step
                unsent.clear(but=step)
            except OSError as error:
                log.warning("could not keep step %d on this machine either: %s", step, error)
