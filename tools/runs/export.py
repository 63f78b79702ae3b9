"""`slotstack export` writes a run's model and tokenizer to a folder of their own."""

from ...checkpoints.export import write_export
from ...checkpoints.folder import Folder
from ...checkpoints.store import WEIGHTS_FILE
from ...data.tokenizer import TOKENIZER_FILE
from ...trainer.errors import storage_errors
from ...trainer.run.folder import RunFolder


def export_run(run: str, out: str, step: int | None = None) -> int:
    """Export a checkpoint, and return its step."""
    with storage_errors(run):
        folder = RunFolder(run)
        checkpoint = folder.checkpoints.chosen(step, files=(WEIGHTS_FILE,))
        tokenizer = folder.tokenizer(checkpoint)
    tokens = {
        "tokenizer": TOKENIZER_FILE if tokenizer.definition else tokenizer.fingerprint,
        "end_of_text": tokenizer.end_of_text,
        "probes": tokenizer.probe_ids if checkpoint.manifest.job["data"]["probe_rate"] else {},
    }
    files = {TOKENIZER_FILE: tokenizer.definition} if tokenizer.definition else {}
    with storage_errors(out):
        write_export(checkpoint, Folder(out), files, tokens)
    return checkpoint.manifest.step
