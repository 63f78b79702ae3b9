"""This module reads a CoNLL-U file as words with their tags and depths."""

import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import fsspec

from ...trainer.errors import JobError, storage_errors

MOST_WORDS = 50_000  # the rest of a file is not read; at 236M their slots take 2.8 GB
_SENTENCES_A_DOCUMENT = 20  # where the file marks none


@dataclass(frozen=True)
class Word:
    """A word includes any space before it. One that stands for several words has no tag."""

    text: str
    tag: str | None = None
    depth: int = 0


@dataclass(frozen=True)
class Sentence:
    document: int
    words: list[Word]


def read_treebank(url: str) -> list[Sentence]:
    import conllu

    sentences: list[Sentence] = []
    document = words = 0
    with (
        storage_errors(url),
        fsspec.open(url, "rt", encoding="utf-8-sig", compression="infer", expand=False) as file,
    ):
        try:
            for tokens in conllu.parse_incr(file):
                document += any(key.startswith("newdoc") for key in tokens.metadata)
                if found := list(_words(tokens)):
                    sentences.append(Sentence(document, found))
                if (words := words + len(found)) >= MOST_WORDS:
                    break
        except UnicodeError:
            raise JobError(f"{url} is not UTF-8; save the file as UTF-8") from None
        except (conllu.exceptions.ParseException, ValueError) as error:
            raise JobError(f"{url}, sentence {len(sentences) + 1}: {error}") from None
    if document:
        return sentences
    return [Sentence(n // _SENTENCES_A_DOCUMENT, each.words) for n, each in enumerate(sentences)]


def _words(tokens: Any) -> Iterator[Word]:
    # Empty nodes have ids such as 8.1, and multiword tokens such as 3-4.
    words = {token["id"]: token for token in tokens if isinstance(token["id"], int)}
    spans = {t["id"][0]: t for t in tokens if isinstance(t["id"], tuple) and t["id"][1] == "-"}
    if list(words) != list(range(1, len(words) + 1)) or len(words) < sum(
        isinstance(token["id"], int) for token in tokens
    ):
        raise ValueError("its words are not numbered 1, 2, 3 and so on; is a blank line missing?")
    depths = _depths(words)
    at, space = 1, ""
    while at <= len(words):
        token = spans.get(at, words[at])
        last = token["id"][2] if at in spans else at
        parts = [words[number] for number in range(at, min(last, len(words)) + 1)]
        if "".join(part["form"] for part in parts) == token["form"]:
            for part in parts:
                yield Word(_text(space, part), part["upos"], depths[part["id"]])
                space = ""
        else:  # as French "du" for "de le"
            yield Word(_text(space, token))
        at, space = last + 1, "" if (token.get("misc") or {}).get("SpaceAfter") == "No" else " "


def _text(space: str, token: Any) -> str:
    return space + unicodedata.normalize("NFC", token["form"])  # as CoNLL-U requires


def _depths(words: dict[int, Any]) -> dict[int, int]:
    """Return each word's depth in the tree, where the root's is 0."""
    children: dict[int | None, list[int]] = {}
    for number, word in words.items():
        if word.get("upos", "_") == "_" or word.get("head") is None:
            raise ValueError(f"word {number} lacks its UPOS or its HEAD")
        children.setdefault(word["head"], []).append(number)
    depths, reached = {0: -1}, [0]
    for head in reached:
        reached += children.get(head, [])
        depths |= dict.fromkeys(children.get(head, []), depths[head] + 1)
    if len(reached) <= len(words):
        raise ValueError(f"word {min(words.keys() - depths.keys())} does not lead to the root")
    return depths
