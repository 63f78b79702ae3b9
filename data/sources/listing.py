"""`find_source` lists a source's files in order, and records what they hold."""

import glob
import os
import posixpath
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import fsspec
import xxhash
from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem
from pydantic import BaseModel

from ..cache import cached, file_digest
from ..errors import CacheError, DataError
from ..formats import FORMATS, shards
from ..network import cancelling_pool, retry
from . import hub
from .built_in import STDLIB, STDLIB_FOLDER, built_in_file
from .files import SourceFile, split_name

_LISTING_MINUTES = 2  # short, because a mistyped host looks just like an outage
_END_BYTES = 2**16
_NOT_DATA = re.compile(
    r"(^|/)([._][^/]*/|\.[^/]*$|(readme|licen[cs]e|dataset_infos?)(\.\w+)?$)", re.IGNORECASE
)
_OF_A_RUN = re.compile(
    r"(.*)/(metrics\.jsonl|(source|status|tokenizer|validation)\.json|job\.yaml"
    r"|(checkpoints|diagnostics|spikes)/step_\d+.*|wandb(/.*)?)"
)


class FileRecord(BaseModel, frozen=True):
    name: str
    size: int
    digest: str  # of the first and last bytes; on the Hub, the Hub's own
    whole_digest: str | None = None  # where the file is on this machine

    def same_content(self, other: "FileRecord") -> bool:
        return (self.size, self.digest) == (other.size, other.digest) and (
            len({self.whole_digest, other.whole_digest} - {None}) < 2
        )


class SourceRecord(BaseModel, frozen=True):
    """A run keeps this record of its source, so that a resume can tell whether it is the same."""

    name: str
    commit: str | None = None
    files: list[FileRecord]

    @property
    def fingerprint(self) -> str:
        contents = [(file.size, file.digest, file.whole_digest) for file in self.files]
        return xxhash.xxh3_64_hexdigest(repr(contents).encode())

    def changes_since(self, old: "SourceRecord") -> list[str]:
        """List what differs. Files with the same contents in the same order may have moved."""
        if len(self.files) == len(old.files) and all(
            map(FileRecord.same_content, self.files, old.files)
        ):
            return []
        now, then = ({file.name: file for file in record.files} for record in (self, old))
        return [
            *(f"{name} is gone" for name in then if name not in now),
            *(f"{name} is new" for name in now if name not in then),
            *(f"{n} has changed" for n in now if n in then and not now[n].same_content(then[n])),
        ]


@dataclass(frozen=True)
class Source:
    files: list[SourceFile]
    record: SourceRecord
    shard_index: shards.Index | None = None


def find_source(name: str, known: SourceRecord | None = None) -> Source:
    """List a source. `known` is a run's record: it pins a Hub data set to its first listing."""
    try:
        if built_in := built_in_file(name):
            return Source([built_in], SourceRecord(name=name, files=[_record(built_in)]))
        if hub_name := _as_hub_name(name):
            return _on_hub(name, hub_name, known if known and known.name == name else None)
        url = str(STDLIB_FOLDER / "*.py") if name == STDLIB else name
        fs, pattern = fsspec.url_to_fs(url)
        files = _matching(fs, pattern, name, known)
        if index := shards.find_index(files):
            record = SourceRecord.model_validate(index.source | {"name": name})
            return Source([file for file in files if file.suffix == shards.SUFFIX], record, index)
        with cancelling_pool(8) as pool:
            return Source(files, SourceRecord(name=name, files=list(pool.map(_record, files))))
    except (OSError, ValueError, ImportError) as error:
        raise DataError(f"cannot read data.source {name}: {error}") from error


def _as_hub_name(name: str) -> hub.HubName | None:
    looks_local = os.path.exists(name.partition("/")[0]) or _is_data(name)
    return hub.HubName.parse(name) if name.startswith(hub.PREFIX) or not looks_local else None


def _on_hub(name: str, hub_name: hub.HubName, known: SourceRecord | None) -> Source:
    commit = known.commit if known and known.commit else hub.pin(hub_name, _LISTING_MINUTES)
    fs, root = fsspec.url_to_fs(hub_name.root(commit))
    if known:
        listed = [(file.name, file.size, file.digest) for file in known.files]
    else:
        if hub_name.files is None:
            paths = [
                f"{root}/{path}" for path in hub.split_files(hub_name, commit, _LISTING_MINUTES)
            ]
        else:
            paths = [file.path for file in _matching(fs, f"{root}/{hub_name.files}", name)]
        infos = retry(lambda: [fs.info(path) for path in paths], name, _LISTING_MINUTES)
        listed = [(i["name"].removeprefix(f"{root}/"), i["size"], i["blob_id"]) for i in infos]
    listed.sort(key=lambda entry: _sort_key(entry[0]))
    files = [SourceFile(fs, f"{root}/{path}", path, size, blob) for path, size, blob in listed]
    _check_formats(files)
    records = [FileRecord(name=path, size=size, digest=blob) for path, size, blob in listed]
    return Source(files, SourceRecord(name=name, commit=commit, files=records))


def _matching(
    fs: AbstractFileSystem, pattern: str, source: str, known: SourceRecord | None = None
) -> list[SourceFile]:
    trained_on = tuple(f"/{file.name}" for file in known.files) if known else ()

    @cache
    def is_run(folder: str) -> bool:
        return fs.exists(f"{folder}/status.json") and fs.exists(f"{folder}/source.json")

    def is_wanted(path: str) -> bool:
        """Leave out a run's own files, which may lie within the source, unless trained on."""
        match = _OF_A_RUN.fullmatch(path)
        return not (match and is_run(match[1])) or path.endswith(trained_on)

    def list_files() -> list[dict[str, Any]]:
        # A name that exists is taken as it is, even with brackets in it.
        if glob.has_magic(pattern) and not fs.exists(pattern):
            fixed = len(re.split(r"[*?[]", pattern)[0].rpartition("/")[0])
            globbed = fs.glob(pattern, detail=True).items()
            matches = [info for path, info in globbed if "/." not in path[fixed:]]  # as a shell
            matches = [info for info in matches if is_wanted(info["name"])]
        else:
            matches = [fs.info(pattern)]
        found = [info for match in matches for info in _files_at(fs, match, is_wanted)]
        return list({info["name"]: info for info in found}.values())

    try:
        infos = retry(list_files, source, _LISTING_MINUTES)
    except FileNotFoundError as error:
        raise DataError(
            f"data.source {source} does not exist ({error.filename or error})"
        ) from None
    if not infos:
        raise DataError(f"data.source {source} has no files of these kinds: {' '.join(FORMATS)}")
    paths = [info["name"] for info in infos]
    root = os.path.commonprefix(paths).rpartition("/")[0]  # noqa: RUF071 (these may be URLs)
    files = [
        SourceFile(
            fs,
            info["name"],
            info["name"].removeprefix(f"{root}/"),
            info["size"],
            fsspec.utils.tokenize(info),
        )
        for info in infos
    ]
    _check_formats(files)
    return sorted(files, key=lambda file: _sort_key(file.name))


def _files_at(
    fs: AbstractFileSystem, info: dict[str, Any], is_wanted: Callable[[str], bool]
) -> list[dict[str, Any]]:
    if info["type"] != "directory":
        # A listing gives a link's own size, and the Hub's download cache is all links.
        return [fs.info(info["name"]) if info.get("islink") else info]
    return [
        file
        for path, entry in fs.find(info["name"], detail=True).items()
        if (_is_data(path) or entry.get("islink"))
        and not _NOT_DATA.search(posixpath.relpath(path, info["name"]))
        and is_wanted(path)
        for file in _files_at(fs, fs.info(path) if entry.get("islink") else entry, is_wanted)
        if _is_data(file["name"])
    ]


def _is_data(name: str) -> bool:
    return split_name(name)[1] in FORMATS


def _sort_key(name: str) -> tuple[str, str]:
    return split_name(name)[0], name  # by stem, so that compressing a file does not move it


def _check_formats(files: list[SourceFile]) -> None:
    for file in files:
        if file.suffix not in FORMATS:
            raise DataError(f"{file.name} is not one of these kinds: {' '.join(FORMATS)}")
        if file.compression and FORMATS[file.suffix].needs_seeking:
            raise DataError(f"{file.name} is read by position, so it must be decompressed first")
        if file.size is None:
            raise DataError(f"the server does not give the size of {file.name}; download it")


def _whole_digest(file: SourceFile) -> str:
    def write(note: Path) -> None:
        note.write_text(file_digest(file.path))

    if file.size >= 2**26:
        with suppress(CacheError):
            return cached("digests", file.stamp, write).read_text()
    return file_digest(file.path)


def _record(file: SourceFile) -> FileRecord:
    ends = file.read(0, _END_BYTES, _LISTING_MINUTES)
    ends += file.read(max(_END_BYTES, file.size - _END_BYTES), file.size, _LISTING_MINUTES)
    whole = None
    if isinstance(file.fs, LocalFileSystem):
        whole = _whole_digest(file)
    digest = xxhash.xxh3_64_hexdigest(ends)
    return FileRecord(name=file.name, size=file.size, digest=digest, whole_digest=whole)
