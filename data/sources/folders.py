"""These functions choose the files of a folder that are trained on, as the Hub would."""

import os
import re
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path

import yaml

from ..errors import DataError
from ..formats import FORMATS
from .files import split_name

Sizes = Mapping[str, int]  # by the path within the folder

OTHER_SPLITS = "of other splits"
NO_SPLIT = "of no split"
NOT_TEXT = "of notes and scripts"
UNKNOWN = "of unknown formats"

# The words that `datasets` goes by, between the characters that it allows beside them.
_IN_FOLDER = r"(^|[-._ 0-9/])({})([-._ 0-9][^/]*)?/"
_IN_NAME = r"(^|[-._ 0-9/])({})[-._ 0-9][^/]*$"
_TRAINING = "train|training"
_OTHERS = "validation|valid|dev|val|test|testing|eval|evaluation"
_HIDDEN = re.compile(r"(^|/)(\.|(__\w+|_temporary|_delta_log)/)")
_NOTES = re.compile(
    r"(^|/)((readme|licen[cs]e|dataset_infos?)(\.\w+)?|requirements\.txt|cache-\w+\.arrow"
    r"|(state|config|dataset_dict|meta|metadata|manifest|stats|tokenizer)\.json)$",
    re.IGNORECASE,
)
_PROSE = {".md", ".rst"}
# What `data.version` 1 reads.
_FIRST_FORMATS = re.compile(
    r"\.(parquet|pq|jsonl|ndjson|json|csv|tsv|txt|text|md|rst|py|bin|tokens)(\.(gz|zst|zstd|bz2))?$",
    re.IGNORECASE,
)
_FIRST_NOTES = re.compile(
    r"(^|/)([._][^/]*/|\.[^/]*$|(readme|licen[cs]e|dataset_infos?)(\.\w+)?$)", re.IGNORECASE
)


def is_visible(path: str, version: int) -> bool:
    """Say whether a file is looked at. The others are not even listed as left out."""
    return not (_HIDDEN if version > 1 else _FIRST_NOTES).search(path)


def left_out(sizes: Sizes, version: int, on_disk: Path | None = None) -> dict[str, str]:
    """Return the files that are not trained on, each with the reason."""
    if version == 1:
        return {path: UNKNOWN for path in sizes if not _FIRST_FORMATS.search(path)}
    reasons = {path: NOT_TEXT for path in sizes if _NOTES.search(path)}
    reasons |= {path: UNKNOWN for path in sizes.keys() - reasons if _suffix(path) not in FORMATS}
    data = {path: size for path, size in sizes.items() if path not in reasons}
    if (chosen := _chosen_by_card(on_disk)) is not None:
        return reasons | {path: OTHER_SPLITS for path in data if path not in chosen}
    reasons |= dict.fromkeys(_strays(data), NOT_TEXT)
    return reasons | outside_training_split(data.keys() - reasons)


def _suffix(path: str) -> str:
    return split_name(path)[1]


def _strays(sizes: Sizes) -> list[str]:
    """List scripts, unless they are the largest kind, and prose that lies beside more records."""
    kinds: Counter[str] = Counter()
    for path, size in sizes.items():
        kinds[_suffix(path)] += size
    largest = max(kinds, key=kinds.__getitem__, default=None)
    is_text = largest in (".txt", ".text", ".py", *_PROSE)
    strays = ({".py"} if is_text else {".py", *_PROSE}) - {largest}
    return [path for path in sizes if _suffix(path) in strays]


def outside_training_split(paths: Collection[str]) -> dict[str, str]:
    """Return the files that are not of the training split. Any other name rules one out."""

    def named(form: str, words: str) -> set[str]:
        return {path for path in paths if re.search(form.format(words), path, re.IGNORECASE)}

    training = named(_IN_FOLDER, _TRAINING)
    others = named(_IN_FOLDER, _OTHERS) - training | named(_IN_NAME, _OTHERS)
    training = training or named(_IN_NAME, _TRAINING) - others or set(paths)
    unnamed = (path for path in paths if path not in training)
    return dict.fromkeys(unnamed, NO_SPLIT) | dict.fromkeys(others, OTHER_SPLITS)


def _chosen_by_card(folder: Path | None) -> set[str] | None:
    """Return the training files that the header of a README.md names, if it names any."""
    if not folder or not (card := folder / "README.md").is_file():
        return None
    header = re.match(rb"(\xef\xbb\xbf)?\s*---\s.*?\n---", card.read_bytes(), re.DOTALL)
    if not header or b"\nconfigs:" not in header[0]:
        return None
    import datasets

    datasets.disable_progress_bars()
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    try:
        splits = datasets.load_dataset_builder(str(folder)).config.data_files
        return {os.path.relpath(path, folder) for path in splits["train"]}
    except (KeyError, OSError, ValueError, yaml.YAMLError) as error:
        raise DataError(
            f"{card} gives no one training split ({str(error).splitlines()[0]}); "
            "let data.source be a subfolder or a glob"
        ) from error


def require_most(source: str, sizes: Sizes, reasons: Mapping[str, str]) -> None:
    """Refuse a folder of which more is left out than read, unless as other splits."""
    read = {path: size for path, size in sizes.items() if path not in reasons}
    kinds = {*map(_suffix, read)}
    for reason in (UNKNOWN, NO_SPLIT) if read else (UNKNOWN, OTHER_SPLITS):
        paths = [path for path in reasons if reasons[path] == reason]
        if reason == NO_SPLIT:  # another kind, such as the text beside its tokens, is no loss
            paths = [path for path in paths if _suffix(path) in kinds]
        if sum(map(sizes.__getitem__, paths)) > sum(read.values()):
            example = max(paths, key=sizes.__getitem__)
            ending = "".join(Path(next(iter(read), example)).suffixes[-1:])
            pattern = f"{source.rstrip('/')}/**/*{ending}"
            raise DataError(
                f"most of data.source {source} would be left out as files {reason}, such as "
                f"{example}. A glob, such as '{pattern}', takes just what it matches; "
                f"these kinds are read: {' '.join(FORMATS)}"
            )
