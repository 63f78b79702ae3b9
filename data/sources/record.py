"""A record says what a source's files hold, so that a change to them can be told."""

from contextlib import suppress
from pathlib import Path

import xxhash
from fsspec.implementations.local import LocalFileSystem
from pydantic import BaseModel

from ..cache import cached, file_digest
from ..errors import CacheError
from ..settings import VERSION
from .files import SourceFile

LISTING_MINUTES = 2  # short, because a mistyped host looks just like an outage
_END_BYTES = 2**16


class FileRecord(BaseModel, frozen=True):
    name: str
    size: int
    digest: str  # of the first and last bytes; on the Hub, the Hub's own
    whole_digest: str | None = None  # where the file is on this machine
    version: str | None = None  # where it is in a bucket, which tells of an edit at the same place

    def same_content(self, other: "FileRecord") -> bool:
        return (self.size, self.digest) == (other.size, other.digest) and (
            len({self.whole_digest, other.whole_digest} - {None}) < 2
        )


class SourceRecord(BaseModel, frozen=True):
    """A run keeps this record of its source, so that a resume can tell whether it is the same."""

    name: str
    commit: str | None = None
    files: list[FileRecord]
    shard_version: int | None = None  # the `data.version` that made it, if it is token shards

    @property
    def fingerprint(self) -> str:
        contents = [(file.size, file.digest, file.whole_digest) for file in self.files]
        return xxhash.xxh3_64_hexdigest(repr(contents).encode())

    def changes_since(self, old: "SourceRecord", version: int = VERSION) -> list[str]:
        """List what differs. Files with the same contents in the same order may have moved.

        Text is cut by the rules of the run's `data.version`, and shards are cut already.
        """
        rules, old_rules = (each.shard_version or version for each in (self, old))
        if rules != old_rules:
            return [f"its text was cut under data.version {rules}, and not {old_rules}"]

        def is_same(now: FileRecord, then: FileRecord) -> bool:
            is_rewritten = self.name == old.name and len({now.version, then.version} - {None}) > 1
            return now.same_content(then) and not is_rewritten

        if len(self.files) == len(old.files) and all(map(is_same, self.files, old.files)):
            return []
        now, then = ({file.name: file for file in record.files} for record in (self, old))
        return [
            *(f"{name} is gone" for name in then if name not in now),
            *(f"{name} is new" for name in now if name not in then),
            *(f"{n} has changed" for n in now if n in then and not is_same(now[n], then[n])),
        ]


def _whole_digest(file: SourceFile) -> str:
    def write(note: Path) -> None:
        note.write_text(file_digest(file.path))

    if file.size >= 2**26:
        with suppress(CacheError):
            return cached("digests", file.stamp, write).read_text()
    return file_digest(file.path)


def record_of(file: SourceFile) -> FileRecord:
    ends = file.read(0, _END_BYTES, LISTING_MINUTES)
    ends += file.read(max(_END_BYTES, file.size - _END_BYTES), file.size, LISTING_MINUTES)
    is_local = isinstance(file.fs, LocalFileSystem)
    whole, version = (_whole_digest(file), None) if is_local else (None, file.version)
    if file.suffix == ".bin" and (index := file.beside(".idx", LISTING_MINUTES)):
        of_index = record_of(index)
        ends, whole = ends + of_index.digest.encode(), whole and f"{whole}{of_index.whole_digest}"
    digest = xxhash.xxh3_64_hexdigest(ends)
    return FileRecord(
        name=file.name, size=file.size, digest=digest, whole_digest=whole, version=version
    )
