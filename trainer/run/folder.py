"""A run describes itself in a few files beside its checkpoints."""

import logging
import platform
from collections.abc import Callable
from contextlib import suppress
from importlib import metadata
from typing import Any

import xxhash

from ...checkpoints.errors import CheckpointError
from ...checkpoints.folder import Folder
from ...checkpoints.store import Checkpoint, CheckpointStore
from ...data.cache import cache_path
from ...data.order.validation_set import VALIDATION_SET_FILE, ValidationSet
from ...data.sources.record import SourceRecord
from ...data.tokenizer import TOKENIZER_FILE, Tokenizer, TrainedTokenizer, load_tokenizer
from ..config.changes import stored_job
from ..config.job import Job
from ..config.job_file import JOB_FILE
from ..config.yaml_io import dump_yaml, parse_yaml
from ..errors import JobError
from ..monitoring.dumps import VALIDATION_FILE
from ..monitoring.metrics import METRICS_FILE, Row, parse_rows, read_rows
from .status import STATUS_FILE

log = logging.getLogger(__name__)

SOURCE_FILE = "source.json"
_LIBRARIES = ("slotstack", "torch", "deepspeed", "tokenizers", "numpy", "pyarrow")


class RunFolder(Folder):
    """Each checkpoint holds copies of the small files, with a checksum.

    A method that is given a checkpoint reads the copy, so losing the file itself costs nothing.
    """

    def __init__(self, url: str, check: Callable[[], None] | None = None) -> None:
        super().__init__(url, check)
        self.checkpoints = CheckpointStore(self)
        self.unsent: CheckpointStore | None = None  # on this machine, for a failed upload
        if not self.local:
            name = xxhash.xxh3_128_hexdigest(self.url.encode())
            self.unsent = CheckpointStore(Folder(str(cache_path("unsent") / name)))

    def copy_of(self, name: str, checkpoint: Checkpoint | None) -> bytes | None:
        return (checkpoint.record.get(name) if checkpoint else None) or self.read(name)

    def notes(self, checkpoint: Checkpoint | None = None) -> dict[str, Any]:
        """Return the `recorded` section of job.yaml."""
        content = parse_yaml(self.copy_of(JOB_FILE, checkpoint) or b"", f"{self.url}/{JOB_FILE}")
        notes = content.get("recorded") if isinstance(content, dict) else None
        return notes if isinstance(notes, dict) else {}

    def source_record(self, checkpoint: Checkpoint | None = None) -> SourceRecord | None:
        content = self.copy_of(SOURCE_FILE, checkpoint)
        try:
            return SourceRecord.model_validate_json(content) if content else None
        except ValueError:  # the manifest's fingerprint can stand in
            log.warning("passing over %s/%s, which is damaged", self.url, SOURCE_FILE)
            return None

    def validation_set(self, checkpoint: Checkpoint | None = None) -> ValidationSet | None:
        return ValidationSet.decode(self.copy_of(VALIDATION_SET_FILE, checkpoint))

    def rows(self, checkpoint: Checkpoint) -> list[Row]:
        """Return the metrics up to a checkpoint's step."""
        step = checkpoint.manifest.step
        stored = [row for row in read_rows(self) if row["step"] <= step]
        rows = parse_rows(checkpoint.record.get(METRICS_FILE, b""))
        if rows and stored and rows[-1].items() <= stored[-1].items():
            rows[-1] = stored[-1]  # a validation may have followed the save
        return rows or stored

    def unsent_checkpoint(self) -> Checkpoint | None:
        """Return the checkpoint that this machine failed to upload, if the run has none as new."""
        steps = self.unsent.steps() if self.unsent else []
        if not self.unsent or not steps or steps[-1] <= max(self.checkpoints.steps(), default=0):
            return None
        with suppress(CheckpointError):
            checkpoint = self.unsent.read(steps[-1])
            # The folder may have been emptied since, or given to another run.
            if self.notes().get("wandb_id", "") == self.notes(checkpoint).get("wandb_id"):
                return checkpoint
        return None

    def tokenizer(self, checkpoint: Checkpoint) -> Tokenizer:
        """Return the tokenizer that a checkpoint was trained with, from the run's own copy."""
        manifest = checkpoint.manifest
        settings = stored_job(manifest).data
        if definition := self.copy_of(TOKENIZER_FILE, checkpoint):
            tokenizer: Tokenizer = TrainedTokenizer(
                definition, settings.end_of_text, settings.version
            )
            if tokenizer.fingerprint == manifest.tokenizer_fingerprint:
                return tokenizer
        tokenizer = load_tokenizer(settings)
        if tokenizer.fingerprint != manifest.tokenizer_fingerprint:
            raise JobError(f"{self.url} has lost the {TOKENIZER_FILE} that it was trained with")
        return tokenizer

    def check_is_ours(self) -> None:
        """Refuse a fresh start that would overwrite files which are not a run's."""
        names = self.names()
        own = {JOB_FILE, METRICS_FILE, SOURCE_FILE, TOKENIZER_FILE, VALIDATION_FILE}
        in_the_way = own.intersection(names)
        if in_the_way and STATUS_FILE not in names:
            raise JobError(
                f"run.dir {self.url} is not a run, and its {min(in_the_way)} would be overwritten"
            )

    def describe(
        self,
        job: Job,
        source: SourceRecord | None,
        tokenizer: Tokenizer,
        validation: ValidationSet | None,
        notes: dict[str, Any],
    ) -> dict[str, bytes]:
        """Write the files that stay the same through a launch, and return them by name."""
        versions = {"python": platform.python_version()}
        for library in _LIBRARIES:
            with suppress(metadata.PackageNotFoundError):
                versions[library] = metadata.version(library)
        recorded = notes | {
            "source_fingerprint": source and source.fingerprint,
            "source_commit": source and source.commit,
            "tokenizer_fingerprint": tokenizer.fingerprint,
            "versions": versions,
        }
        contents = {
            SOURCE_FILE: source.model_dump_json().encode() if source else None,
            TOKENIZER_FILE: tokenizer.definition,
            VALIDATION_SET_FILE: validation.encode() if validation else None,
            JOB_FILE: dump_yaml(job.model_dump() | {"recorded": recorded}),
        }
        files = {name: content for name, content in contents.items() if content}
        for name, content in files.items():
            self.write(name, content)
        return files
