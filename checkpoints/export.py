"""An export turns a checkpoint into the folder that `slotstack.model.load` opens."""

import json
from typing import Any

from safetensors.torch import save

from ..model import loading
from .errors import CheckpointError
from .folder import Folder
from .store import WEIGHTS_FILE, Checkpoint


def write_export(
    checkpoint: Checkpoint, out: Folder, tokenizer_files: dict[str, bytes], tokens: dict[str, Any]
) -> None:
    """Write an export. `tokens` says what the ids mean, and goes into config.json as it is."""
    if out.names():
        raise CheckpointError(f"{out.url} is not empty; an export needs a folder of its own")
    manifest, model = checkpoint.manifest, checkpoint.model()
    config = {
        "slotstack_format": loading.FORMAT,
        "model": manifest.job["model"],
        "vocab_size": manifest.vocab_size,
        "context": manifest.job["data"]["context"],
        "step": manifest.step,
        **tokens,
    }
    config |= model.export_config(config["context"], tokens["end_of_text"])
    stored = checkpoint.tensors[WEIGHTS_FILE]
    tensors = {model.export_name(name): tensor for name, tensor in stored.items()}
    out.write(loading.WEIGHTS_FILE, save(tensors, metadata={"format": "pt"}))
    for name, content in tokenizer_files.items():
        out.write(name, content)
    out.write(loading.CONFIG_FILE, json.dumps(config, indent=1).encode())
