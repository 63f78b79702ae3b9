"""`find_source` lists a source's files in order."""

import glob
import os
import posixpath
import re
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import fsspec
from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem
from tqdm import tqdm

from ..errors import DataError
from ..formats import FORMATS, shards
from ..network import cancelling_pool, retry
from ..settings import VERSION
from . import folders, hub
from .built_in import STDLIB, STDLIB_FOLDER, built_in_file
from .files import SourceFile, split_name
from .record import LISTING_MINUTES, FileRecord, SourceRecord, record_of

_OF_A_RUN = re.compile(
    r"(.*)/(metrics\.jsonl|(source|status|tokenizer|validation)\.json|job\.yaml"
    r"|validation_set\.safetensors"
    r"|(checkpoints|diagnostics|spikes)/step_\d+.*|wandb(/.*)?)"
)

Info = dict[str, Any]  # as fsspec describes a file


@dataclass(frozen=True)
class Source:
    files: list[SourceFile]
    record: SourceRecord
    shard_index: shards.Index | None = None
    left_out: dict[str, list[int]] = field(default_factory=dict)  # files' sizes, by the reason

    def summary(self) -> str:
        def amount(sizes: list[int], kind: str = "") -> str:
            files = f"{len(sizes):,} file{'s' * (len(sizes) != 1)} {kind}".strip()
            return f"{files} ({tqdm.format_sizeof(sum(sizes), 'B')})"

        others = ", ".join(amount(sizes, reason) for reason, sizes in self.left_out.items())
        read = f"reading {amount([file.size for file in self.files])}"
        return f"{read}; leaving out {others}" if others else read


def find_source(name: str, known: SourceRecord | None = None, version: int = VERSION) -> Source:
    """List a source. `known` is a run's record: it pins a Hub data set to its first listing."""
    try:
        if built_in := built_in_file(name):
            return Source([built_in], SourceRecord(name=name, files=[record_of(built_in)]))
        if hub_name := _as_hub_name(name):
            return _on_hub(name, hub_name, known if known and known.name == name else None, version)
        url = str(STDLIB_FOLDER / "*.py") if name == STDLIB else name
        fs, pattern = fsspec.url_to_fs(url)
        files, left_out = _matching(fs, pattern, name, known, version)
        if index := shards.find_index(files):
            return _of_shards(name, files, index, version)
        with cancelling_pool(8) as pool:
            record = SourceRecord(name=name, files=list(pool.map(record_of, files)))
        return Source(files, record, left_out=left_out)
    except (OSError, ValueError, ImportError) as error:
        raise DataError(f"cannot read data.source {name}: {error}") from error


def _of_shards(name: str, files: list[SourceFile], index: shards.Index, version: int) -> Source:
    record = SourceRecord.model_validate(
        index.source | {"name": name, "shard_version": index.version}
    )
    pairs = [
        *zip((each for each in files if each.suffix == shards.SUFFIX), record.files, strict=True)
    ]
    left_out: dict[str, list[int]] = {}
    if index.version < version:  # they were made of a folder's every split
        reasons = folders.outside_training_split([text.name for _, text in pairs])
        others = [shard for shard, text in pairs if reasons.get(text.name) == folders.OTHER_SPLITS]
        if 0 < len(others) < len(pairs):
            pairs = [pair for pair in pairs if pair[0] not in others]
            left_out[folders.OTHER_SPLITS] = [shard.size for shard in others]
    record = record.model_copy(update={"files": [text for _, text in pairs]})
    return Source([shard for shard, _ in pairs], record, index, left_out)


def _as_hub_name(name: str) -> hub.HubName | None:
    looks_local = os.path.exists(name.partition("/")[0]) or _is_data(name)
    return hub.HubName.parse(name) if name.startswith(hub.PREFIX) or not looks_local else None


def _on_hub(name: str, hub_name: hub.HubName, known: SourceRecord | None, version: int) -> Source:
    commit = known.commit if known and known.commit else hub.pin(hub_name, LISTING_MINUTES)
    fs, root = fsspec.url_to_fs(hub_name.root(commit))
    left_out: dict[str, list[int]] = {}
    if known:
        listed = [(file.name, file.size, file.digest) for file in known.files]
    else:
        if hub_name.files is None:
            paths = [
                f"{root}/{path}" for path in hub.split_files(hub_name, commit, LISTING_MINUTES)
            ]
        else:
            found, left_out = _matching(fs, f"{root}/{hub_name.files}", name, version=version)
            paths = [file.path for file in found]
        infos = retry(lambda: [fs.info(path) for path in paths], name, LISTING_MINUTES)
        listed = [(i["name"].removeprefix(f"{root}/"), i["size"], i["blob_id"]) for i in infos]
    listed.sort(key=lambda entry: _sort_key(entry[0]))
    files = [SourceFile(fs, f"{root}/{path}", path, size, blob) for path, size, blob in listed]
    _check_formats(files)
    records = [FileRecord(name=path, size=size, digest=blob) for path, size, blob in listed]
    return Source(files, SourceRecord(name=name, commit=commit, files=records), left_out=left_out)


def _matching(
    fs: AbstractFileSystem,
    pattern: str,
    source: str,
    known: SourceRecord | None = None,
    version: int = VERSION,
) -> tuple[list[SourceFile], dict[str, list[int]]]:
    """Return the files to read, and the sizes of those that are left out, by the reason."""
    try:
        listing = partial(_list, fs, pattern, source, known, version)
        infos, left_out = retry(listing, source, LISTING_MINUTES)
    except FileNotFoundError as error:
        raise DataError(
            f"data.source {source} does not exist ({error.filename or error})"
        ) from None
    if not infos:
        raise DataError(f"data.source {source} has no files of these kinds: {' '.join(FORMATS)}")
    root = os.path.commonprefix([*infos]).rpartition("/")[0]  # noqa: RUF071 (these may be URLs)
    files = [SourceFile.of(fs, info, path.removeprefix(f"{root}/")) for path, info in infos.items()]
    _check_formats(files)
    return sorted(files, key=lambda file: _sort_key(file.name)), left_out


def _list(
    fs: AbstractFileSystem, pattern: str, source: str, known: SourceRecord | None, version: int
) -> tuple[dict[str, Info], dict[str, list[int]]]:
    trained_on = tuple(f"/{file.name}" for file in known.files) if known else ()

    @cache
    def is_run(folder: str) -> bool:
        return fs.exists(f"{folder}/status.json") and fs.exists(f"{folder}/source.json")

    def is_wanted(path: str) -> bool:
        """Leave out a run's own files, which may lie within the source, unless trained on."""
        match = _OF_A_RUN.fullmatch(path)
        return not (match and is_run(match[1])) or path.endswith(trained_on)

    def below(folder: str) -> Iterator[Info]:
        for path, entry in fs.find(folder, detail=True).items():
            if folders.is_visible(posixpath.relpath(path, folder), version) and is_wanted(path):
                info = _followed(fs, entry)
                yield from below(path) if info["type"] == "directory" else [info]

    fs.invalidate_cache()
    # A name that exists is taken as it is, even with brackets in it.
    if is_glob := glob.has_magic(pattern) and not fs.exists(pattern):
        fixed = len(re.split(r"[*?[]", pattern)[0].rpartition("/")[0])
        globbed = fs.glob(pattern, detail=True).items()
        visible = (info for path, info in globbed if "/." not in path[fixed:])  # as in a shell
        matches = [_followed(fs, info) for info in visible if is_wanted(info["name"])]
    else:
        is_prefix = not fs.exists(pattern) and fs.exists(f"{pattern}.idx")  # as Megatron takes it
        matches = [fs.info(pattern + ".bin" * is_prefix)]
    infos = {each["name"]: each for each in matches if each["type"] != "directory"}
    left_out: dict[str, list[int]] = {}
    for folder in (each["name"].rstrip("/") for each in matches if each["type"] == "directory"):
        found = {posixpath.relpath(info["name"], folder): info for info in below(folder)}
        sizes = {
            path: info["size"] or 0 for path, info in found.items() if not _is_index(path, found)
        }
        reasons = folders.left_out(
            sizes, version, Path(folder) if isinstance(fs, LocalFileSystem) else None
        )
        if version > 1 and not is_glob:
            folders.require_most(source, sizes, reasons)
        infos |= {found[path]["name"]: found[path] for path in sizes if path not in reasons}
        for path, reason in reasons.items():
            if found[path]["name"] not in infos:  # a glob may match it by itself too
                left_out.setdefault(reason, []).append(sizes[path])
    return {path: info for path, info in infos.items() if not _is_index(path, infos)}, left_out


def _followed(fs: AbstractFileSystem, entry: Info) -> Info:
    # A listing gives a link's own size, and the Hub's download cache is all links.
    return fs.info(entry["name"]) if entry.get("islink") else entry


def _is_index(path: str, paths: Container[str]) -> bool:
    return path.endswith(".idx") and f"{path[:-4]}.bin" in paths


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
