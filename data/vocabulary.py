"""These functions read and rewrite the parsed contents of a tokenizer.json."""

import json
import re
from collections.abc import Mapping
from typing import Any

from .probes import PROBES

Spec = dict[str, Any]

PROBE_NAMES = [f"<|{name}|>" for name in PROBES]
_PLAIN = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)


def _byte_level_alphabet() -> dict[int, str]:
    """Return the character that GPT-2's files write for each byte."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    return {b: chr(b) for b in printable} | {b: chr(256 + n) for n, b in enumerate(others)}


def _has_step(spec: Spec, kind: str, *stages: str) -> bool:
    return f'"type": "{kind}"' in json.dumps([spec.get(stage) for stage in stages])


def _is_byte_level(spec: Spec) -> bool:
    return _has_step(spec, "ByteLevel", "pre_tokenizer", "decoder")


def has_byte_tokens(spec: Spec) -> bool:
    """Say whether a token may hold part of a character."""
    return _is_byte_level(spec) or bool(spec["model"].get("byte_fallback"))


def adds_a_space(spec: Spec) -> bool:
    """Say whether decoding takes off a space that was put before the text."""
    is_stripped = _has_step(spec, "Strip", "decoder")
    return is_stripped or _has_step(spec, "Metaspace", "decoder")


def token_bytes(spec: Spec, vocabulary: Mapping[str, int]) -> list[bytes]:
    """Return the bytes that each id stands for, as far as the tokenizer keeps them."""
    model, added = spec["model"], {token["content"] for token in spec.get("added_tokens") or ()}
    is_byte_level = _is_byte_level(spec)
    byte_of = {character: byte for byte, character in _byte_level_alphabet().items()}
    inner, last = model.get("continuing_subword_prefix"), model.get("end_of_word_suffix")

    def spelled(token: str) -> bytes:
        if token in added:
            return token.encode()
        if is_byte_level and byte_of.keys() >= set(token):
            return bytes(map(byte_of.__getitem__, token))
        if model.get("byte_fallback") and re.fullmatch(r"<0x[0-9A-F]{2}>", token):
            return bytes.fromhex(token[3:5])
        if inner:
            token = token.removeprefix(inner) if token.startswith(inner) else f" {token}"
        if last and token.endswith(last):
            token = token.removesuffix(last) + " "
        return token.replace("\u2581", " ").encode()

    table = [b""] * (max(vocabulary.values()) + 1)
    for token, number in vocabulary.items():
        table[number] = spelled(token)
    return table


def name_of(spec: Spec, id_: int) -> str:
    added = (token["content"] for token in spec.get("added_tokens") or () if token["id"] == id_)
    if isinstance(vocab := spec["model"]["vocab"], dict):
        return next(added, None) or next(name for name in vocab if vocab[name] == id_)
    return next(added, None) or vocab[id_][0]


def repeatable(spec: Spec) -> Spec:
    """Turn off what some files ask for: cutting, padding, and merges left out by chance."""
    model = spec["model"] | ({"dropout": None} if "dropout" in spec["model"] else {})
    return spec | {"truncation": None, "padding": None, "model": model}


def without_token(spec: Spec, name: str) -> Spec:
    """Rename a token so that no text is encoded as it. Every id stays as it is."""
    hidden, model = "\U0010fffd" * 16, dict(spec["model"])

    def renamed(token: str) -> str:
        return hidden if token == name else token

    if isinstance(model["vocab"], dict):
        model["vocab"] = {renamed(token): number for token, number in model["vocab"].items()}
    else:
        model["vocab"] = [[renamed(token), score] for token, score in model["vocab"]]
    if model.get("unk_token"):
        model["unk_token"] = renamed(model["unk_token"])
    if "merges" in model:
        inner = model.get("continuing_subword_prefix") or ""
        pairs = (each.split(" ") if isinstance(each, str) else each for each in model["merges"])
        model["merges"] = [
            [a, b] for a, b in pairs if name not in (a, b, a + b.removeprefix(inner))
        ]
    added = [
        each | {"content": renamed(each["content"])} for each in spec.get("added_tokens") or ()
    ]
    return spec | {"model": model, "added_tokens": added, "post_processor": None}


def without_probes(spec: Spec) -> Spec:
    """Take off the probes that an export has added."""
    added = spec.get("added_tokens") or []
    if [token["content"] for token in added[-len(PROBES) :]] != PROBE_NAMES:
        return spec
    return spec | {"added_tokens": added[: -len(PROBES)]}


def for_export(spec: Spec, end: str, end_id: int, first_probe: int | None) -> Spec:
    """Return a tokenizer that puts end-of-text before a text, as training did, and nothing else."""
    added = [token for token in spec.get("added_tokens") or () if token["id"] != end_id]
    specials = [(end_id, end), *(enumerate(PROBE_NAMES, first_probe) if first_probe else ())]
    added += [{"id": id_, "content": name, "special": True, **_PLAIN} for id_, name in specials]
    mark = {"SpecialToken": {"id": end, "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    template = {
        "type": "TemplateProcessing",
        "single": [mark, first],
        "pair": [mark, first, mark, second],
        "special_tokens": {end: {"id": end, "ids": [end_id], "tokens": [end]}},
    }
    added.sort(key=lambda token: token["id"])
    return repeatable(spec) | {"added_tokens": added, "post_processor": template}


def spec_of_bytes() -> Spec:
    """Describe the tokenizer whose ids are a text's bytes."""
    steps = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": False,
        "use_regex": False,
    }
    vocab = {character: byte for byte, character in _byte_level_alphabet().items()}
    model = {"type": "BPE", "vocab": vocab, "merges": []}
    return {"version": "1.0", "pre_tokenizer": steps, "decoder": steps, "model": model}


def spec_of_characters(alphabet: str, replacements: Mapping[str, str], unknown: str) -> Spec:
    """Describe a tokenizer that has one id for each of some characters."""
    steps = [
        {"type": "Replace", "pattern": {"String": old}, "content": new}
        for old, new in replacements.items()
    ]
    vocab = {character: number for number, character in enumerate(alphabet)}
    return {
        "version": "1.0",
        "normalizer": {"type": "Sequence", "normalizers": steps},
        "decoder": {"type": "Fuse"},
        "model": {"type": "BPE", "vocab": vocab, "merges": [], "unk_token": unknown},
    }
