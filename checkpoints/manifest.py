"""The manifest is written last, and makes a folder a checkpoint."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from typing import Any

from .errors import CheckpointError, Damaged

FORMAT = 1


@dataclass(frozen=True)
class Manifest:
    """With the tensors and the run's metrics, this is all that a resume needs."""

    step: int
    job: dict[str, Any]
    cursor: dict[str, int]
    vocab_size: int
    source_fingerprint: str
    tokenizer_fingerprint: str
    permanent: bool = False  # never pruned
    files: dict[str, str] = field(default_factory=dict)  # name: SHA-256

    def encode(self) -> bytes:
        body = {"format": FORMAT, **asdict(self)}
        return json.dumps(body | {"sha256": _checksum(body)}, indent=1).encode()

    @classmethod
    def decode(cls, content: bytes, where: str) -> "Manifest":
        try:
            body = dict(json.loads(content))
            is_newer = body["format"] > FORMAT
        except (ValueError, KeyError, TypeError):
            raise Damaged("its manifest cannot be read") from None
        if is_newer:
            raise CheckpointError(
                f"{where} has checkpoint format {body['format']}, and this version of slotstack "
                f"reads up to {FORMAT}; upgrade slotstack"
            )
        if body.pop("sha256", None) != _checksum(body):
            raise Damaged("its manifest does not match its own checksum")
        del body["format"]
        return cls(**body)


def _checksum(body: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()
