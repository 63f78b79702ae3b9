"""A trained model with its tokenizer, from a run or from an export: `eval` and `generate`."""

import math
from dataclasses import dataclass, replace
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from ..checkpoints.store import WEIGHTS_FILE
from ..data.corpus import Corpus
from ..data.errors import DataError
from ..data.held_out import leading_documents
from ..data.settings import DataSettings
from ..data.sources import SourceRecord, find_source
from ..data.tokenizer import BYTES, Tokenizer, load_tokenizer
from ..data.windows import joined
from ..model import LanguageModel, exported
from ..model.generation import generate
from ..model.jit import eager
from ..model.loss import IGNORED, chunk_tokens
from ..trainer import hardware
from ..trainer.errors import JobError, storage_errors
from ..trainer.resume import stored_job
from ..trainer.run_folder import RunFolder


@dataclass(frozen=True)
class Trained:
    model: LanguageModel
    tokenizer: Tokenizer
    context: int
    step: int
    data: DataSettings | None = None  # an export does not know what it was trained on
    source: SourceRecord | None = None

    @classmethod
    def open(cls, name: str, step: int | None = None) -> "Trained":
        device = hardware.default_device()
        if not Path(name, exported.CONFIG_FILE).expanduser().is_file():
            with storage_errors(name):
                folder = RunFolder(name)
                checkpoint = folder.checkpoints.chosen(step, files=(WEIGHTS_FILE,))
                manifest, data = checkpoint.manifest, stored_job(checkpoint.manifest).data
                model, tokenizer = checkpoint.model().to(device), folder.tokenizer(manifest)
                return cls(
                    model, tokenizer, data.context, manifest.step, data, folder.source_record()
                )
        try:
            config = exported.read_config(name)
        except ValueError as error:
            raise JobError(str(error)) from error
        if step not in (None, config["step"]):
            raise JobError(f"{name} is an export of step {config['step']} alone")
        which = BYTES if config["tokenizer"] == BYTES else str(Path(name, config["tokenizer"]))
        tokenizer = load_tokenizer(DataSettings("-", tokenizer=which))
        tokenizer.end_of_text = config["end_of_text"]
        return cls(exported.load(name, device), tokenizer, config["context"], config["step"])

    def evaluate(self, source: str | None, column: str | None, limit: int | None) -> dict[str, Any]:
        """On the start of a source's fixed order, which for the run's own is its validation set."""
        tokens = self._tokens(source, column, limit)
        rows = -(-(len(tokens) - 1) // self.context)
        batch = torch.full((2, rows * self.context), IGNORED)
        batch[0] = 0
        batch[:, : len(tokens) - 1] = torch.from_numpy(
            np.stack([tokens[:-1], tokens[1:]]).astype(int)
        )
        device = self.model.embedding.device
        dtype = (
            torch.bfloat16
            if device.type == "cuda" and hardware.has_fast_bf16(device)
            else torch.float32
        )
        weights, nats = self.model.weights(dtype), 0.0
        passes = batch.view(2, rows, -1).split(max(1, chunk_tokens(device) // self.context), dim=1)
        for inputs, targets in tqdm(passes, disable=None, leave=False):
            losses, _ = self.model.scores(weights, inputs.to(device), targets.to(device), eager)
            nats += losses.double().sum().item()
        count, size = len(tokens) - 1, self.tokenizer.byte_count(tokens[1:])
        return {
            "step": self.step,
            "tokens": count,
            "bytes": size,
            "loss": nats / count,
            "perplexity": math.exp(min(700, nats / count)),
            "bits_per_byte": nats / math.log(2) / size,
        }

    def _tokens(self, source: str | None, column: str | None, limit: int | None) -> Any:
        if source is None:
            if self.data is None:
                raise JobError("an export has no validation set; name a text with --source")
            settings, found = self.data, find_source(self.data.source, self.source)
            if self.source and (changes := found.record.changes_since(self.source)):
                raise DataError(f"{settings.source} is not as it was in training: {changes[0]}")
            held_out = settings.validation_tokens // self.context * self.context
            limit = min(limit or held_out, held_out)
        else:
            settings, found = DataSettings(source), find_source(source)
            settings = replace(settings, column=column or settings.column)
            limit = limit or settings.validation_tokens
        documents = leading_documents(Corpus(found, settings, self.tokenizer), limit + 1)
        if not documents:
            raise DataError(f"{settings.source} holds no text")
        return joined(documents, self.tokenizer.end_of_text)[: limit + 1]

    def continuation(self, prompt: str, tokens: int, **sampling: Any) -> str:
        """Up to so many tokens, or to the end of the document."""
        end, choices = self.tokenizer.end_of_text, self.tokenizer.text_vocab_size
        start = [end, *self.tokenizer.encode([prompt])[0].tolist()]
        sampled = generate(self.model, start, self.context, choices, **sampling)
        return self.tokenizer.decode([*start[1:], *takewhile(end.__ne__, islice(sampled, tokens))])
