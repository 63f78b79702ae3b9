"""The store keeps a run's checkpoints, in one format for every engine and number of ranks."""

import errno
import hashlib
import logging
import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from fsspec.callbacks import Callback
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from ..model import LanguageModel
from ..model.catalog import build_on_meta, config_from, fill
from .errors import CheckpointError, Damaged
from .folder import DRAFT_SUFFIX, Folder
from .manifest import Manifest

log = logging.getLogger(__name__)

MANIFEST_FILE = "manifest.json"
WEIGHTS_FILE = "model.safetensors"  # parameters and buffers, by name
OPTIMIZER_FILE = "optimizer.safetensors"  # `{parameter}.{state}`, such as `embedding.exp_avg`
TENSOR_FILES = (WEIGHTS_FILE, OPTIMIZER_FILE)
_SPARE_BYTES = 2**24  # a save leaves room for the run's logs

Tensors = Mapping[str, Mapping[str, Tensor]]  # by file, then by name


@dataclass(frozen=True)
class Checkpoint:
    manifest: Manifest
    tensors: Tensors

    def model(self) -> LanguageModel:
        model = build_on_meta(config_from(self.manifest.job["model"]), self.manifest.vocab_size)
        return fill(model, self.tensors[WEIGHTS_FILE])


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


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

    def write(self, checkpoint: Checkpoint) -> None:
        """Write a checkpoint. Whatever goes wrong, no other is touched."""
        step, tensors = checkpoint.manifest.step, checkpoint.tensors
        folder = self._at(step)
        self._remove(step)
        size = sum(tensor.nbytes for file in tensors.values() for tensor in file.values())
        if (free := folder.free_bytes()) < size + _SPARE_BYTES:
            raise OSError(errno.ENOSPC, f"it needs {size / 1e9:.2f} GB; {free / 1e9:.2f} are free")

        def write_file(name: str) -> str:
            with folder.creating(name, self.uploaded) as path:
                path.touch()
                usual_mode = path.stat().st_mode
                try:
                    save_file(dict(tensors[name]), path)
                except SafetensorError as error:
                    raise OSError(str(error)) from error
                path.chmod(usual_mode)  # safetensors leaves a file that only its owner can read
                return _sha256(path)

        try:
            with ThreadPoolExecutor(len(tensors)) as pool:
                files = dict(zip(tensors, pool.map(write_file, tensors), strict=True))
        except Exception:
            with suppress(Exception):  # `prune` gets what is left
                self._remove(step)
            raise
        folder.write(MANIFEST_FILE, replace(checkpoint.manifest, files=files).encode())

    def read(self, step: int, files: tuple[str, ...] = TENSOR_FILES) -> Checkpoint:
        """Verify a checkpoint, and map it from disk rather than copy it into memory."""
        folder, manifest = self._at(step), self.manifest(step)

        def read_file(name: str) -> dict[str, Tensor]:
            try:
                with folder.fetched(name) as path:
                    if _sha256(path) != manifest.files[name]:
                        raise Damaged(f"{name} does not match its checksum")
                    return load_file(path)
            except FileNotFoundError:
                raise Damaged(f"{name} is missing") from None

        with ThreadPoolExecutor(len(files)) as pool:
            return Checkpoint(manifest, dict(zip(files, pool.map(read_file, files), strict=True)))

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
                self._remove(step)  # a save that was cut short
                continue
            with suppress(CheckpointError):  # a damaged one is left for its owner to look at
                is_permanent = self.manifest(step).permanent
                if replay_step and step < replay_step:
                    is_permanent, replay_step = True, None
                if (keep := keep - 1) < 0 and not is_permanent:
                    self._remove(step)

    def _remove(self, step: int) -> None:
        """Remove only the files that a save makes, the manifest first."""
        folder = self._at(step)
        present = folder.names()
        own = [name + end for name in (MANIFEST_FILE, *TENSOR_FILES) for end in ("", DRAFT_SUFFIX)]
        drafts = [name for name in present if re.fullmatch(r"\.tmp\w{6}", name)]  # safetensors'
        for name in (*own, *drafts):
            if name in present:
                folder.remove(name)
        folder.remove_if_empty()
