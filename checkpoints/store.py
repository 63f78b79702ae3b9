"""The store keeps a run's checkpoints, in one format for every engine and number of ranks."""

import errno
import hashlib
import logging
import os
import re
import zipfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fsspec.callbacks import Callback
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from ..model import LanguageModel
from ..model.catalog import build_on_meta, config_from, fill
from .errors import CheckpointError, Damaged
from .folder import Folder
from .manifest import Manifest
from .uploads import DRAFT_SUFFIX

log = logging.getLogger(__name__)

MANIFEST_FILE = "manifest.json"
WEIGHTS_FILE = "model.safetensors"  # parameters and buffers, by name
OPTIMIZER_FILE = "optimizer.safetensors"  # `{parameter}.{state}`, such as `embedding.exp_avg`
TENSOR_FILES = (WEIGHTS_FILE, OPTIMIZER_FILE)
RECORD_FILE = "record.zip"  # copies of the run's own small files, such as its metrics
_SPARE_BYTES = 2**24  # a save leaves room for the run's logs

Tensors = Mapping[str, Mapping[str, Tensor]]  # by file, then by name


@dataclass(frozen=True)
class Checkpoint:
    manifest: Manifest
    tensors: Tensors
    record: Mapping[str, bytes] = field(default_factory=dict)  # by file; a checkpoint may lack it

    @property
    def size(self) -> int:
        return sum(tensor.nbytes for file in self.tensors.values() for tensor in file.values())

    def model(self) -> LanguageModel:
        model = build_on_meta(config_from(self.manifest.job["model"]), self.manifest.vocab_size)
        return fill(model, self.tensors[WEIGHTS_FILE])


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _write_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    path.touch()
    usual_mode = path.stat().st_mode
    try:
        save_file(dict(tensors), path)
    except SafetensorError as error:
        if code := re.search(r"os error (\d+)", str(error)):
            raise OSError(int(code[1]), os.strerror(int(code[1]))) from error
        raise OSError(str(error)) from error
    path.chmod(usual_mode)  # safetensors leaves a file that only its owner can read


def _write_record(record: Mapping[str, bytes], path: Path) -> None:
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, content in record.items():
            archive.writestr(name, content)


def _read_record(path: Path) -> dict[str, bytes]:
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


class CheckpointStore:
    def __init__(self, run: Folder) -> None:
        self._run = run
        self._folder = run / "checkpoints"
        self.uploaded = Callback()  # its `value` changes as an upload goes on

    def _at(self, step: int) -> Folder:
        return self._folder / f"step_{step:08}"

    def _begun_steps(self) -> list[int]:
        matches = (re.fullmatch(r"step_(\d{8})", name) for name in self._folder.names())
        return [int(match[1]) for match in matches if match]

    def steps(self) -> list[int]:
        """List the steps whose checkpoints have a manifest, oldest first."""
        return [step for step in self._begun_steps() if MANIFEST_FILE in self._at(step).names()]

    def manifest(self, step: int) -> Manifest:
        folder = self._at(step)
        if (content := folder.read(MANIFEST_FILE)) is None:
            raise Damaged("it has no manifest")
        return Manifest.decode(content, folder.url)

    def write(self, checkpoint: Checkpoint, last_good: int | None = None) -> None:
        """Write a checkpoint. No other is touched, unless the disk is full and `last_good` given.

        Older ones than that are then removed, the oldest first, if that can make enough room.
        """
        while True:
            try:
                return self._write(checkpoint)
            except OSError as error:
                is_full = self._folder.local and error.errno in (errno.ENOSPC, errno.EDQUOT)
                if not (is_full and self._make_room(checkpoint.size, last_good)):
                    raise

    def _write(self, checkpoint: Checkpoint) -> None:
        step, size = checkpoint.manifest.step, checkpoint.size
        folder = self._at(step)
        self.remove(step)
        if (free := folder.free_bytes()) < size + _SPARE_BYTES:
            raise OSError(errno.ENOSPC, f"it needs {size / 1e9:.2f} GB; {free / 1e9:.2f} are free")

        def write_file(name: str) -> str:
            with folder.creating(name, self.uploaded) as path:
                if name == RECORD_FILE:
                    _write_record(checkpoint.record, path)
                else:
                    _write_tensors(checkpoint.tensors[name], path)
                return _sha256(path)

        names = [*checkpoint.tensors, RECORD_FILE]
        try:
            with ThreadPoolExecutor(len(names)) as pool:
                files = dict(zip(names, pool.map(write_file, names), strict=True))
        except Exception:
            with suppress(Exception):  # `prune` gets what is left
                self.remove(step)
            raise
        folder.write(MANIFEST_FILE, replace(checkpoint.manifest, files=files).encode())

    def _make_room(self, size: int, last_good: int | None) -> bool:
        """Remove what unfinished saves left, or else one old checkpoint. Say if anything went."""
        finished = self.steps()
        if any(self.remove(step) for step in self._begun_steps() if step not in finished):
            return True
        spare = [step for step in finished if step < (last_good or 0) and self._is_spare(step)]
        free = self._folder.free_bytes() + len(spare) * size
        if not (last_good and spare) or free < size + _SPARE_BYTES:
            return False
        try:
            self.read(last_good)  # it may be the only one left, so it has to be sound
        except CheckpointError:
            return False
        log.warning("the disk is full, so the checkpoint of step %d is removed", spare[0])
        return self.remove(spare[0])

    def _is_spare(self, step: int) -> bool:
        try:
            return not self.manifest(step).permanent
        except CheckpointError:  # a damaged one is left for its owner to look at
            return False

    def read(self, step: int, files: tuple[str, ...] = TENSOR_FILES) -> Checkpoint:
        """Verify a checkpoint, and map it from disk rather than copy it into memory."""
        folder, manifest = self._at(step), self.manifest(step)

        def read_file(name: str) -> dict[str, Any]:
            try:
                with folder.fetched(name) as path:
                    if _sha256(path) != manifest.files.get(name):
                        raise Damaged(f"{name} does not match its checksum")
                    return _read_record(path) if name == RECORD_FILE else load_file(path)
            except FileNotFoundError:
                raise Damaged(f"{name} is missing") from None

        with ThreadPoolExecutor(len(files)) as pool:
            tensors = dict(zip(files, pool.map(read_file, files), strict=True))
        try:
            return Checkpoint(manifest, tensors, read_file(RECORD_FILE))
        except Damaged:  # the run's own files stand in for their copies
            return Checkpoint(manifest, tensors)

    def newest(self, files: tuple[str, ...] = TENSOR_FILES) -> Checkpoint | None:
        """Return the newest sound checkpoint, or None if no save was ever completed."""
        faults = []
        for step in reversed(self._begun_steps()):
            try:
                return self.read(step, files)
            except Damaged as fault:
                log.warning("passing over the checkpoint of step %d: %s", step, fault)
                faults.append(f"step {step}: {fault}")
        if self.steps():
            raise CheckpointError(f"{self._run.url} has no sound checkpoint ({'; '.join(faults)})")
        return None

    def chosen(self, step: int | None, files: tuple[str, ...] = TENSOR_FILES) -> Checkpoint:
        """Return the checkpoint of this step, or the newest if none is given."""
        if step is None and (newest := self.newest(files)):
            return newest
        steps = self.steps()
        if not steps:
            raise CheckpointError(f"{self._run.url} is not a run with a checkpoint")
        if step is None or step not in steps:
            listed = ", ".join(map(str, steps))
            raise CheckpointError(f"{self._run.url} has checkpoints of steps {listed}, not {step}")
        try:
            return self.read(step, files)
        except Damaged as fault:
            raise CheckpointError(f"the checkpoint of step {step} is damaged: {fault}") from None

    def prune(self, newest: int, keep: int, replay_step: int | None = None) -> None:
        """Of those up to the one just written, keep the last few and the permanent ones.

        Also keep the last before `replay_step`, from which that step can be rebuilt.
        """
        for step in reversed([step for step in self._begun_steps() if step <= newest]):
            if MANIFEST_FILE not in self._at(step).names():
                self.remove(step)  # a save that was cut short
                continue
            with suppress(CheckpointError):  # a damaged one is left for its owner to look at
                is_permanent = self.manifest(step).permanent
                if replay_step and step < replay_step:
                    is_permanent, replay_step = True, None
                if (keep := keep - 1) < 0 and not is_permanent:
                    self.remove(step)

    def clear(self, but: int | None = None) -> None:
        for step in self._begun_steps():
            if step != but:
                self.remove(step)

    def abort_uploads(self) -> None:
        self._folder.abort_uploads()

    def remove(self, step: int) -> bool:
        """Remove only the files that a save makes, the manifest first. Say if there were any."""
        folder = self._at(step)
        present = folder.names()
        files = MANIFEST_FILE, *TENSOR_FILES, RECORD_FILE
        own = [name + end for name in files for end in ("", DRAFT_SUFFIX) if name + end in present]
        own += [name for name in present if re.fullmatch(r"\.tmp\w{6}", name)]  # safetensors'
        for name in own:
            folder.remove(name)
        folder.remove_if_empty()
        return bool(own)
