"""A tokenizer turns text into ids, and gives the probes the ids after its own."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import xxhash
from numpy.typing import NDArray

from .errors import DataError, Outage
from .network import retry
from .probes import PROBES
from .settings import CHARS, DataSettings

Tokens = NDArray[np.integer[Any]]

BYTES = "bytes"
TOKENIZER_FILE = "tokenizer.json"
_USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]")
_VOCAB_MULTIPLE = 64  # matrix units want it


class Tokenizer(ABC):
    text_vocab_size: int  # also the first probe's id
    end_of_text: int
    definition: bytes | None  # the contents of tokenizer.json, where there is one
    fingerprint: str

    @abstractmethod
    def encode(self, texts: list[str]) -> list[Tokens]:
        """Return each text's ids. A special token's name is encoded as the text that it is."""

    @abstractmethod
    def _decode(self, ids: list[int]) -> bytes: ...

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
        """Return the length in UTF-8 of the text that these ids stand for."""
        return len(self._decode(ids[ids != self.end_of_text].tolist()))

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

    def _decode(self, ids: list[int]) -> bytes:
        return bytes(ids)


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

    def _decode(self, ids: list[int]) -> bytes:
        return bytes(self._ALPHABET[each] for each in ids)


BUILT_IN: dict[str, type[ByteTokenizer | CharTokenizer]] = {
    BYTES: ByteTokenizer,
    CHARS: CharTokenizer,
}


class TrainedTokenizer(Tokenizer):
    """This runs a tokenizer.json, under `tokenizers` 0.23 or 1.x."""

    def __init__(self, definition: bytes, end_of_text: str | None) -> None:
        self.definition = definition
        # Some files ask to cut or pad every text to a model's length.
        spec = json.loads(definition) | {"truncation": None, "padding": None}
        backend: Any = tokenizers.Tokenizer.from_str(json.dumps(spec))
        self._is_compiled = hasattr(backend, "compile")
        if self._is_compiled:
            backend = backend.compile()
        else:
            backend.encode_special_tokens = True
        self._backend = backend
        vocabulary = backend.get_vocab()
        self.text_vocab_size = max(vocabulary.values()) + 1
        candidates = (end_of_text,) if end_of_text else _USUAL_ENDS
        ends = [vocabulary[name] for name in candidates if name in vocabulary]
        if not ends:
            raise DataError(
                f"it has no token {' or '.join(candidates)}; "
                "name its end-of-text token in data.end_of_text"
            )
        self.end_of_text = ends[0]
        identity = json.dumps([spec, self.end_of_text], sort_keys=True)
        self.fingerprint = xxhash.xxh3_64_hexdigest(identity.encode())

    def encode(self, texts: list[str]) -> list[Tokens]:
        if self._is_compiled:
            encodings = self._backend.encode_batch(
                texts, add_special_tokens=False, encode_special_tokens=True
            )
            return [np.from_dlpack(each.ids_dlpack).astype(self.dtype) for each in encodings]
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(each.ids, self.dtype) for each in encodings]

    def _decode(self, ids: list[int]) -> bytes:
        return self._backend.decode(ids, skip_special_tokens=False).encode()

    def __reduce__(self) -> tuple[Any, ...]:
        return TrainedTokenizer, (self.definition, self._backend.id_to_token(self.end_of_text))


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
        return TrainedTokenizer(definition, settings.end_of_text)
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
