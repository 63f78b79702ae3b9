"""A run describes itself in a few files beside its checkpoints."""

import platform
from contextlib import suppress
from importlib import metadata
from typing import Any

from ...checkpoints.folder import Folder
from ...checkpoints.manifest import Manifest
from ...checkpoints.store import CheckpointStore
from ...data.sources.listing import SourceRecord
from ...data.tokenizer import TOKENIZER_FILE, Tokenizer, TrainedTokenizer, load_tokenizer
from ..config.job import Job
from ..config.job_file import JOB_FILE
from ..config.yaml_io import dump_yaml, parse_yaml
from ..errors import JobError
from ..monitoring.dumps import VALIDATION_FILE
from ..monitoring.metrics import METRICS_FILE
from .status import STATUS_FILE

SOURCE_FILE = "source.json"
_LIBRARIES = ("slotstack", "torch", "deepspeed", "tokenizers", "numpy", "pyarrow")


class RunFolder(Folder):
    def __init__(self, url: str) -> None:
        super().__init__(url)
        self.checkpoints = CheckpointStore(self)

    def notes(self) -> dict[str, Any]:
        """Return the `recorded` section of job.yaml."""
        content = parse_yaml(self.read(JOB_FILE) or b"", f"{self.url}/{JOB_FILE}")
        return content.get("recorded", {}) if isinstance(content, dict) else {}

    def source_record(self) -> SourceRecord | None:
        content = self.read(SOURCE_FILE)
        return SourceRecord.model_validate_json(content) if content else None

    def tokenizer(self, manifest: Manifest) -> Tokenizer:
        """Return the tokenizer that a checkpoint was trained with, from the run's own copy."""
        settings = Job.model_validate(manifest.job).data
        if definition := self.read(TOKENIZER_FILE):
            tokenizer: Tokenizer = TrainedTokenizer(definition, settings.end_of_text)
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
        self, job: Job, source: SourceRecord | None, tokenizer: Tokenizer, notes: dict[str, Any]
    ) -> None:
        if source:
            self.write(SOURCE_FILE, source.model_dump_json().encode())
        if tokenizer.definition:
            self.write(TOKENIZER_FILE, tokenizer.definition)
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
        self.write(JOB_FILE, dump_yaml(job.model_dump() | {"recorded": recorded}))
