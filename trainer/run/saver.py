"""The saver writes in the background, so that training waits only for a copy into host memory."""

import logging
import time
from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor

from ...checkpoints.manifest import Manifest
from ...checkpoints.store import TENSOR_FILES, Checkpoint, CheckpointStore
from ...data.network import retry
from ..background import BackgroundWriter
from ..config.job import CheckpointSettings

log = logging.getLogger(__name__)

SavedTensors = Iterable[tuple[str, str, Tensor]]


class Saver:
    def __init__(
        self,
        store: CheckpointStore,
        settings: CheckpointSettings,
        saved_step: int | None,
        before_writing: Callable[[], None],
        on_saved: Callable[[int], None],
    ) -> None:
        self.saved_step = saved_step
        self.failure: Exception | None = None  # of the latest save
        self._store, self._settings = store, settings
        self._before_writing, self._on_saved = before_writing, on_saved
        self._snapshot: dict[str, dict[str, Tensor]] = {file: {} for file in TENSOR_FILES}
        self._writer = BackgroundWriter("could not remove old checkpoints")
        self._last_save, self._uploaded = time.monotonic(), 0

    @property
    def is_busy(self) -> bool:
        return not self._writer.wait(0)

    def is_due_by_clock(self) -> bool:
        waited = time.monotonic() - self._last_save
        return not self.is_busy and waited > 60 * self._settings.every_minutes

    def save(self, manifest: Manifest, state: SavedTensors, replay_step: int | None) -> None:
        """Copy the state and start writing it. The last save must be over, as there is one copy."""
        assert not self.is_busy
        for file, name, tensor in state:
            if name not in self._snapshot[file]:  # then kept: new pages cost more than the copy
                self._snapshot[file][name] = torch.empty(tensor.shape, dtype=tensor.dtype)
            self._snapshot[file][name].copy_(tensor)
        self._last_save = time.monotonic()
        self._writer.submit(partial(self._write, Checkpoint(manifest, self._snapshot), replay_step))

    def close(self) -> None:
        self._writer.close(seconds=20)  # after a crash, a save in flight may still land

    def wait(self, seconds: float) -> bool:
        """Wait so long for the save, and say whether more has been uploaded since the last wait."""
        self._writer.wait(seconds)
        before, self._uploaded = self._uploaded, self._store.uploaded.value
        return self._uploaded != before

    def attempt(self, action: Callable[[], None], what: str) -> Exception | None:
        """Wait out an outage of the storage, and return what went wrong instead of raising it."""
        try:
            retry(action, what, self._settings.outage_minutes)
        except Exception as error:
            return error
        return None

    def _write(self, checkpoint: Checkpoint, replay_step: int | None) -> None:
        step = checkpoint.manifest.step

        def write() -> None:
            self._before_writing()
            self._store.write(checkpoint)

        self.failure = self.attempt(write, "the run's storage")
        if self.failure:  # the last good checkpoint stands, and the next save may work
            log.warning("could not save step %d: %s", step, self.failure)
            return
        self.saved_step = step
        self._on_saved(step)
        self._store.prune(step, self._settings.keep, replay_step)
