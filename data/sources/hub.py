"""These functions find the files of one revision of a data set on the Hugging Face Hub."""

import os
import re
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..errors import DataError
from ..network import retry

PREFIX = "hf://datasets/"
_REPO = r"(?P<repo>\w[\w.-]*/\w[\w.-]*)"
_NAME = re.compile(
    rf"(?:{PREFIX})?{_REPO}(?::(?P<config>[^:@/]*)(?::(?P<split>\w+))?)?(?:@(?P<revision>[^/]+))?"
)
_FILES = re.compile(rf"{PREFIX}{_REPO}(?:@(?P<revision>[^/]+))?/(?P<files>.*)")


@dataclass(frozen=True)
class HubName:
    """A name is `OWNER/NAME[:CONFIG[:SPLIT]][@REVISION]` or `hf://datasets/OWNER/NAME/GLOB`."""

    repo: str
    revision: str | None
    config: str | None = None
    split: str | None = None
    files: str | None = None

    @classmethod
    def parse(cls, source: str) -> "HubName | None":
        match = _NAME.fullmatch(source.rstrip("/")) or _FILES.fullmatch(source)
        return cls(**match.groupdict()) if match else None

    def root(self, commit: str) -> str:
        return f"{PREFIX}{self.repo}@{commit}"


def pin(name: HubName, minutes: float) -> str:
    """Return the commit that the name's revision stands for now."""
    from huggingface_hub import HfApi, errors

    ask = partial(HfApi().dataset_info, name.repo, revision=name.revision, timeout=30)
    try:
        return str(retry(ask, name.repo, minutes).sha)
    except errors.RevisionNotFoundError as error:
        raise DataError(f"{name.repo} has no revision {name.revision}") from error
    except (OSError, errors.HFValidationError) as error:
        raise DataError(
            f"data.source {name.repo} is neither a path here nor a Hub data set that you can "
            "read; a private or gated one needs `hf auth login` or HF_TOKEN"
        ) from error


def split_files(name: HubName, commit: str, minutes: float) -> list[str]:
    """List the paths, within the repository, of the chosen config and split."""
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    import datasets

    datasets.disable_progress_bars()

    def resolve() -> Any:
        # Only the listing: `datasets` cannot resume a shuffled stream exactly.
        builder = datasets.load_dataset_builder(name.repo, name.config or None, revision=commit)
        return builder.config.data_files

    try:
        splits = retry(resolve, name.repo, minutes)
    except (ValueError, OSError, RuntimeError) as error:
        raise DataError(f"cannot list {name.repo}: {error}") from error
    split = name.split or "train"
    if split not in splits:
        raise DataError(f"{name.repo} has no split {split!r}, only {', '.join(map(str, splits))}")
    return [url.removeprefix(name.root(commit) + "/") for url in splits[split]]
