"""Tokenizers of each kind: small ones that are written out here, and real ones.

Running this file downloads the real ones. The tests leave them out if they are not there.
"""

import json
import shutil
import string
from pathlib import Path

import pytest

REAL = Path(__file__).parents[2] / "build/tokenizers"
REPOSITORIES = (
    "openai-community/gpt2",
    "google-t5/t5-small",
    "FacebookAI/xlm-roberta-base",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google-bert/bert-base-uncased",
)
LETTERS = [*string.ascii_lowercase, *string.digits, *".</>"]
MARK = {"type": "Metaspace", "replacement": "\u2581", "prepend_scheme": "always", "split": True}


def _spec(specials, model, **steps):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [
        {"id": n, "content": name, "special": True, **flags} for n, name in enumerate(specials)
    ]
    return {"version": "1.0", "added_tokens": added, "model": model, **steps}


def _numbered(names):
    return {name: number for number, name in enumerate(names)}


def _byte_fallback():
    specials, in_bytes = ["<unk>", "<s>", "</s>"], [f"<0x{byte:02X}>" for byte in range(256)]
    merges = [["t", "h"], ["<", "/"], ["s", ">"], ["</", "s>"]]  # the last makes end-of-text
    vocab = _numbered([*specials, *in_bytes, "\u2581", *LETTERS, "th", "</", "s>"])
    model = {"type": "BPE", "vocab": vocab, "merges": merges, "byte_fallback": True, "dropout": 0.5}
    unmark = {"type": "Replace", "pattern": {"String": "\u2581"}, "content": " "}
    first = {"SpecialToken": {"id": "<s>", "type_id": 0}}
    single = [first, {"Sequence": {"id": "A", "type_id": 0}}]
    return _spec(
        specials,
        model | {"unk_token": "<unk>"},
        normalizer={"type": "Replace", "pattern": {"String": " "}, "content": "\u2581"},
        decoder={
            "type": "Sequence",
            "decoders": [unmark, {"type": "ByteFallback"}, {"type": "Fuse"}],
        },
        post_processor={
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
    )


def _unigram():
    specials = ["<pad>", "</s>", "<unk>"]
    pieces = [[name, 0.0] for name in specials] + [
        [each, -3.0] for each in ["\u2581", *LETTERS, "the"]
    ]
    model = {"type": "Unigram", "unk_id": 2, "vocab": pieces}
    return _spec(specials, model, pre_tokenizer=MARK, decoder=MARK)


def _word_piece():
    specials = ["[UNK]", "[SEP]"]
    vocab = _numbered([*specials, *LETTERS, *(f"##{each}" for each in LETTERS), "the"])
    model = {
        "type": "WordPiece",
        "vocab": vocab,
        "unk_token": "[UNK]",
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
    }
    steps = {"normalizer": {"type": "Lowercase"}, "pre_tokenizer": {"type": "Whitespace"}}
    return _spec(
        specials, model, decoder={"type": "WordPiece", "prefix": "##", "cleanup": True}, **steps
    )


SMALL = {"byte fallback": _byte_fallback, "unigram": _unigram, "word piece": _word_piece}
NAMES = [
    "bytes",
    *SMALL,
    *(pytest.param(each.partition("/")[2], marks=pytest.mark.slow) for each in REPOSITORIES),
]


def tokenizer_name(name, folder):
    """Return what `data.tokenizer` is set to."""
    if name in SMALL:
        (path := folder / "tokenizer.json").write_text(json.dumps(SMALL[name]()))
        return str(path)
    if name not in ("bytes", "chars") and not (REAL / f"{name}.json").exists():
        pytest.skip("run tests/data/tokenizers_to_try.py to download it")
    return name if name in ("bytes", "chars") else str(REAL / f"{name}.json")


if __name__ == "__main__":
    from huggingface_hub import hf_hub_download

    REAL.mkdir(parents=True, exist_ok=True)
    for repository in REPOSITORIES:
        name = repository.partition("/")[2]
        shutil.copyfile(hf_hub_download(repository, "tokenizer.json"), REAL / f"{name}.json")
