"""Two sources need no download: part of Python's own source, and a test of exact recall."""

import re
import string
import sysconfig
from functools import partial
from pathlib import Path

import numpy as np
from fsspec.implementations.local import LocalFileSystem

from ..cache import cached
from ..errors import DataError
from ..seeding import Purpose, SeededGenerator
from .files import SourceFile

STDLIB = "python-stdlib"
RECALL = "key-value-recall"
STDLIB_FOLDER = Path(sysconfig.get_path("stdlib"))

RECALL_PAIRS = (2, 4, 8, 16)
RECALL_CONTEXT = 64  # a document and its end-of-text, so that no sequence begins within one
RECALL_MARK = "?"
_RECALL_DOCUMENTS = 2**18 + 2**13  # 8,192 steps of 32, and a validation set


def built_in_file(name: str) -> SourceFile | None:
    """Return the one file of `python-stdlib:START:END` or `key-value-recall`, or else None."""
    if name == RECALL:
        path, file_name = cached("made", name, _write_recall), "recall.jsonl"
    elif span := re.fullmatch(rf"{STDLIB}:(\d+):(\d+)", name):
        text = _stdlib_text(*map(int, span.groups()))
        path, file_name = (
            cached("made", text, partial(Path.write_bytes, data=text.encode())),
            "stdlib.txt",
        )
    else:
        return None
    return SourceFile(LocalFileSystem(), str(path), file_name, path.stat().st_size, path.name)


def _stdlib_text(start: int, end: int) -> str:
    text = "".join(path.read_text("utf-8") for path in sorted(STDLIB_FOLDER.glob("*.py")))
    if not start < end <= len(text):
        raise DataError(f"{STDLIB}:START:END needs START < END <= {len(text):,} characters")
    return text[start:end]


def _write_recall(path: Path) -> None:
    """Write lines such as "aXbQ?bQaXaX…": some pairs, the mark, and the pairs asked again."""
    keys, values = (
        np.frombuffer(letters.encode(), np.uint8)
        for letters in (string.ascii_lowercase, string.ascii_uppercase)
    )
    generator, count = SeededGenerator(Purpose.RECALL), _RECALL_DOCUMENTS // len(RECALL_PAIRS)

    def distinct(letters: np.ndarray, many: int) -> np.ndarray:
        return letters[
            generator.uniform(count * len(letters)).reshape(count, -1).argsort()[:, :many]
        ]

    def constant(text: str) -> np.ndarray:
        return np.tile(np.frombuffer(text.encode(), np.uint8), (count, 1))

    lines = []
    for many in RECALL_PAIRS:
        pairs = np.stack([distinct(keys, many), distinct(values, many)], axis=-1)
        asked = generator.below(many, count * (RECALL_CONTEXT // 2 - 1 - many)).reshape(
            count, -1, 1
        )
        parts = constant('"'), pairs, constant(RECALL_MARK), np.take_along_axis(pairs, asked, 1)
        lines.append(np.hstack([*(part.reshape(count, -1) for part in parts), constant('"\n')]))
    path.write_bytes(np.stack(lines, axis=1).tobytes())
