"""A tokenizer turns text into ids, and gives the probes the ids after its own."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from functools import cached_property
from itertools import groupby
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np
import tokenizers
import xxhash
from numpy.typing import NDArray

from . import vocabulary
from .errors import DataError, Outage
from .network import retry
from .probes import PROBES
from .settings import CHARS, VERSION, DataSettings

Tokens = NDArray[np.integer[Any]]

BYTES = "bytes"
TOKENIZER_FILE = "tokenizer.json"
USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]")
_USUAL_STARTS = ("<|begin_of_text|>", "<|startoftext|>", "<s>", "<bos>", "[CLS]")
_VOCAB_MULTIPLE = 64  # matrix units want it


class Tokenizer(ABC):
    text_vocab_size: int  # also the first probe's id
    end_of_text: int
    definition: bytes | None  # the contents of tokenizer.json, where there is one
    fingerprint: str
    end_name = "<|endoftext|>"
    unknown: int | None = None  # the id of what it has no token for
    possible_ends: Mapping[str, int] = MappingProxyType(
        {}
    )  # that other tools put between documents

    @abstractmethod
    def encode(self, texts: list[str]) -> list[Tokens]:
        """Return each text's ids. A special token's name is encoded as the text that it is."""

    @property
    @abstractmethod
    def spec(self) -> vocabulary.Spec:
        """Return the contents of a tokenizer.json that gives the same ids."""

    @property
    @abstractmethod
    def token_bytes(self) -> list[bytes]:
        """Return the bytes that each id stands for."""

    def _decode(self, ids: list[int]) -> bytes:
        return b"".join(map(self.token_bytes.__getitem__, ids))

    def decode(self, ids: Iterable[int]) -> str:
        """Return the text, with end-of-text and probes shown by name."""
        names = {token: name for name, token in self.probe_ids.items()}
        names[self.end_of_text] = "endoftext"
        return "".join(
            "".join(f"<|{names[each]}|>" for each in run)
            if is_named
            else self._decode(list(run)).decode(errors="replace")
            for is_named, run in groupby(map(int, ids), names.__contains__)
        )

    def byte_count(self, ids: Tokens) -> int:
        """Return the length in UTF-8 of what the tokenizer has kept of a text."""
        return int(self._byte_counts[ids].sum())

    @cached_property
    def _byte_counts(self) -> NDArray[np.int64]:
        return np.array([len(each) for each in self.token_bytes])

    @property
    def probe_ids(self) -> dict[str, int]:
        return dict(zip(PROBES, range(self.text_vocab_size, self.vocab_size), strict=False))

    @property
    def vocab_size(self) -> int:
        return -(-(self.text_vocab_size + len(PROBES)) // _VOCAB_MULTIPLE) * _VOCAB_MULTIPLE

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype("<u2" if self.text_vocab_size <= 2**16 else "<u4")


class ByteTokenizer(Tokenizer):
    text_vocab_size = 257
    end_of_text = 256
    definition = None
    fingerprint = BYTES

    def encode(self, texts: list[str]) -> list[Tokens]:
        return [np.frombuffer(text.encode(), np.uint8).astype(self.dtype) for text in texts]

    @property
    def spec(self) -> vocabulary.Spec:
        return vocabulary.spec_of_bytes()

    @cached_property
    def token_bytes(self) -> list[bytes]:
        return [*(bytes([byte]) for byte in range(256)), b""]


class CharTokenizer(Tokenizer):
    """These are the ZeroPoint paper's 96 ids: printable ASCII and the line end, with no probes.

    End-of-text takes the backtick's place, so that reads as `'`. A tab reads as a space, and any
    other character as `?`.
    """

    text_vocab_size = vocab_size = 96
    end_of_text = 95
    definition = None
    fingerprint = CHARS
    _ALPHABET = b"\n" + bytes(range(32, 127)).replace(b"`", b"")

    def __init__(self) -> None:
        self._ids = np.full(128, self._ALPHABET.index(b"?"), self.dtype)
        self._ids[list(self._ALPHABET)] = range(len(self._ALPHABET))
        self._ids[list(b"`\t")] = self._ids[list(b"' ")]

    def encode(self, texts: list[str]) -> list[Tokens]:
        return [self._ids[np.frombuffer(t.encode("ascii", "replace"), np.uint8)] for t in texts]

    @property
    def spec(self) -> vocabulary.Spec:
        return vocabulary.spec_of_characters(self._ALPHABET.decode(), {"`": "'", "\t": " "}, "?")

    @cached_property
    def token_bytes(self) -> list[bytes]:
        return [*(bytes([byte]) for byte in self._ALPHABET), b""]


BUILT_IN: dict[str, type[ByteTokenizer | CharTokenizer]] = {
    BYTES: ByteTokenizer,
    CHARS: CharTokenizer,
}


class _Backend:
    """This runs a tokenizer.json, under `tokenizers` 0.23 or 1.x."""

    def __init__(self, spec: vocabulary.Spec) -> None:
        backend: Any = tokenizers.Tokenizer.from_str(json.dumps(vocabulary.repeatable(spec)))
        self._is_compiled = hasattr(backend, "compile")
        if self._is_compiled:
            backend = backend.compile()
        else:
            backend.encode_special_tokens = True
        self.tokenizer = backend

    def encode(self, texts: list[str], dtype: np.dtype[Any]) -> list[Tokens]:
        if self._is_compiled:
            encodings = self.tokenizer.encode_batch(
                texts, add_special_tokens=False, encode_special_tokens=True
            )
            return [np.from_dlpack(each.ids_dlpack).astype(dtype) for each in encodings]
        encodings = self.tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(each.ids, dtype) for each in encodings]


class TrainedTokenizer(Tokenizer):
    def __init__(self, definition: bytes, end_of_text: str | None, version: int = VERSION) -> None:
        self.definition, self._version = definition, version
        self._spec = vocabulary.without_probes(json.loads(definition))
        self._backend = _Backend(self._spec)
        self._ids: dict[str, int] = self._backend.tokenizer.get_vocab()
        self.text_vocab_size = max(self._ids.values()) + 1
        candidates = (end_of_text,) if end_of_text else USUAL_ENDS
        if not (ends := [name for name in candidates if name in self._ids]):
            raise DataError(
                f"it has no token {' or '.join(candidates)}; "
                "name its end-of-text token in data.end_of_text"
            )
        self.end_name, self.end_of_text = ends[0], self._ids[ends[0]]
        model = self._spec["model"]
        self.unknown = model.get("unk_id", self._ids.get(model.get("unk_token")))
        marks = (name for name in (*USUAL_ENDS, *_USUAL_STARTS) if name in self._ids)
        self.possible_ends = {name: self._ids[name] for name in marks}
        identity = [self._spec | {"truncation": None, "padding": None}, self.end_of_text]
        self.fingerprint = xxhash.xxh3_64_hexdigest(json.dumps(identity, sort_keys=True).encode())

    @property
    def spec(self) -> vocabulary.Spec:
        return self._spec

    @cached_property
    def token_bytes(self) -> list[bytes]:
        return vocabulary.token_bytes(self._spec, self._ids)

    def encode(self, texts: list[str]) -> list[Tokens]:
        documents, end = self._backend.encode(texts, self.dtype), self.end_of_text
        if self._version == 1 or not documents or end not in np.concatenate(documents):
            return documents
        # To some tokenizers, such as T5's, end-of-text is an ordinary piece too.
        for number in (number for number, each in enumerate(documents) if end in each):
            (ids,) = self._without_end.encode([texts[number]], self.dtype)
            documents[number] = ids[ids != end]  # it may also stand for what is unknown
        return documents

    @cached_property
    def _without_end(self) -> _Backend:
        return _Backend(vocabulary.without_token(self._spec, self.end_name))

    def _decode(self, ids: list[int]) -> bytes:
        if not vocabulary.has_byte_tokens(self._spec):
            return self._backend.tokenizer.decode(ids, skip_special_tokens=False).encode()
        # The library's decoder would spoil every character near one that is cut.
        return super()._decode(ids).removeprefix(b" " * vocabulary.adds_a_space(self._spec))

    def __reduce__(self) -> tuple[Any, ...]:
        return TrainedTokenizer, (self.definition, self.end_name, self._version)


def load_tokenizer(settings: DataSettings, kept: bytes | None = None) -> Tokenizer:
    """Load `bytes`, `chars`, a tokenizer.json, a folder with one, or a model on the Hub.

    `kept` is a run's own copy, which stands in for the Hub's and for a file that is gone.
    """
    name = settings.tokenizer
    if name in BUILT_IN:
        return BUILT_IN[name]()
    path = Path(name).expanduser()
    try:
        if path.exists():
            definition = (path / TOKENIZER_FILE if path.is_dir() else path).read_bytes()
        else:
            definition = kept or _download(name)
        return TrainedTokenizer(definition, settings.end_of_text, settings.version)
    except Outage:
        raise
    except Exception as error:  # `tokenizers` raises the base class
        raise DataError(f"cannot load data.tokenizer {name}: {error}") from error


def _download(name: str) -> bytes:
    from huggingface_hub import errors, hf_hub_download

    if name.endswith(".json"):
        raise DataError("there is no such file")
    try:
        path = retry(lambda: hf_hub_download(name, TOKENIZER_FILE), f"tokenizer {name}", 1)
    except (errors.HfHubHTTPError, errors.HFValidationError) as error:
        raise DataError(
            f"it is neither `{BYTES}`, nor `{CHARS}`, nor a path, nor a Hub model with a "
            f"{TOKENIZER_FILE} that your token can read"
        ) from error
    return Path(path).read_bytes()
