"""`slotstack export` writes a run's model and tokenizer to a folder of their own."""

import json

from ...checkpoints.export import write_export
from ...checkpoints.folder import Folder
from ...checkpoints.store import WEIGHTS_FILE
from ...data.tokenizer import TOKENIZER_FILE
from ...data.vocabulary import for_export
from ...trainer.errors import storage_errors
from ...trainer.run.folder import RunFolder


def export_run(run: str, out: str, step: int | None = None) -> int:
    """Export a checkpoint, and return its step."""
    with storage_errors(run):
        folder = RunFolder(run)
        checkpoint = folder.checkpoints.chosen(step, files=(WEIGHTS_FILE,))
        tokenizer = folder.tokenizer(checkpoint)
    data = checkpoint.manifest.job["data"]
    probes = tokenizer.probe_ids if data["probe_rate"] else {}
    tokens = {
        "tokenizer": TOKENIZER_FILE if tokenizer.definition else tokenizer.fingerprint,
        "tokenizer_fingerprint": tokenizer.fingerprint,
        "end_of_text": tokenizer.end_of_text,
        "probes": probes,
    }
    end, first_probe = tokenizer.end_name, min(probes.values(), default=None)
    contents = {
        TOKENIZER_FILE: for_export(tokenizer.spec, end, tokenizer.end_of_text, first_probe),
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            **dict.fromkeys(("bos_token", "eos_token", "pad_token"), end),
            "model_max_length": data["context"],
            "model_input_names": ["input_ids", "attention_mask"],
            "clean_up_tokenization_spaces": False,
        },
    }
    files = {name: json.dumps(content).encode() for name, content in contents.items()}
    with storage_errors(out):
        write_export(checkpoint, Folder(out), files, tokens)
    return checkpoint.manifest.step
