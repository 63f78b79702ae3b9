"""`eval` and `generate` open a trained model with its tokenizer, from a run or an export."""

import json
import math
import re
from dataclasses import dataclass
from itertools import islice, pairwise, takewhile
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from ...checkpoints.store import WEIGHTS_FILE
from ...data import vocabulary
from ...data.errors import DataError
from ...data.order.corpus import Corpus
from ...data.order.held_out import draw_validation_set
from ...data.order.sampling import draw_sample
from ...data.order.validation_set import ValidationSet
from ...data.settings import DataSettings
from ...data.sources.listing import find_source
from ...data.sources.record import SourceRecord
from ...data.tokenizer import BUILT_IN, Tokenizer, Tokens, TrainedTokenizer
from ...model import LanguageModel, loading
from ...model.generation import generate
from ...model.scoring import IGNORED, chunk_tokens
from ...trainer.config.changes import stored_job
from ...trainer.distributed import hardware
from ...trainer.errors import JobError, storage_errors
from ...trainer.run.folder import RunFolder


@dataclass(frozen=True)
class Trained:
    model: LanguageModel
    tokenizer: Tokenizer
    context: int
    step: int
    data: DataSettings | None = None  # an export does not know what it was trained on
    source: SourceRecord | None = None
    has_probes: bool = True  # whether it was trained with them
    validation_set: ValidationSet | None = None

    @classmethod
    def open(cls, name: str, step: int | None = None) -> "Trained":
        """Open a run, one of its checkpoints' folders, or an export."""
        device = hardware.default_device()
        if inside := re.fullmatch(r"(?:(.*)/)?checkpoints/step_(\d+)/?", name):
            if step not in (None, int(inside[2])):
                raise JobError(f"{name} is not the checkpoint of step {step}")
            name, step = inside[1] or ".", int(inside[2])
        if not Path(name, loading.CONFIG_FILE).expanduser().is_file():
            with storage_errors(name):
                folder = RunFolder(name)
                checkpoint = folder.checkpoints.chosen(step, files=(WEIGHTS_FILE,))
                manifest, data = checkpoint.manifest, stored_job(checkpoint.manifest).data
                model, kept = checkpoint.model().to(device), folder.tokenizer(checkpoint)
                return cls(
                    model,
                    kept,
                    data.context,
                    manifest.step,
                    data,
                    folder.source_record(checkpoint),
                    data.probe_rate > 0,
                    folder.validation_set(checkpoint),
                )
        try:
            config = loading.read_config(name)
        except ValueError as error:
            raise JobError(str(error)) from error
        if step not in (None, config["step"]):
            raise JobError(f"{name} is an export of step {config['step']} alone")
        if (which := config["tokenizer"]) in BUILT_IN:
            tokenizer: Tokenizer = BUILT_IN[which]()
        else:
            tokenizer = _exported_tokenizer(Path(name, which).expanduser(), config)
        model, has_probes = loading.load(name, device), bool(config["probes"])
        return cls(model, tokenizer, config["context"], config["step"], has_probes=has_probes)

    def evaluate(
        self,
        source: str | None = None,
        column: str | None = None,
        limit: int | None = None,
        context: int | None = None,
    ) -> dict[str, Any]:
        documents, limit = self._documents(source, column, limit)
        tokens, device = documents.joined(self.tokenizer.end_of_text, limit), self.model.device
        batch = self.batch(tokens, context)
        context = batch.shape[-1]
        is_bf16 = device.type == "cuda" and hardware.has_fast_bf16(device)
        nats = torch.zeros(context, dtype=torch.float64, device=device)  # by position
        micro_batches = batch.split(max(1, chunk_tokens(device) // context), dim=1)
        with self.model.autocast(torch.bfloat16 if is_bf16 else torch.float32):
            for inputs, targets in tqdm(micro_batches, disable=None, leave=False):
                nats += self.model.scores(inputs, targets)[0].double().sum(0)
        counts, total = (batch[1] != IGNORED).sum(0), nats.sum().item()
        count, size = len(tokens) - 1, max(1, round(documents.byte_count(limit, self.tokenizer)))
        edges = [0, *takewhile(context.__gt__, (4**power for power in range(3, 32))), context]
        return {
            "step": self.step,
            "tokens": count,
            "bytes": size,
            "loss": total / count,
            "perplexity": math.exp(min(700, total / count)),
            "bits_per_byte": total / math.log(2) / size,
            "loss_by_position": {
                f"{start}-{end - 1}": (nats[start:end].sum() / counts[start:end].sum()).item()
                for start, end in pairwise(edges)
            },
        }

    def batch(self, tokens: Tokens, context: int | None = None) -> Tensor:
        """Cut inputs and targets, (2, rows, context), with the last row filled up unscored."""
        context = min(context or self.context, len(tokens) - 1)
        ids = torch.from_numpy(tokens.astype(int)).to(self.model.device)
        filling = 0, -(len(ids) - 1) % context
        rows = [F.pad(ids[:-1], filling), F.pad(ids[1:], filling, value=IGNORED)]
        return torch.stack(rows).view(2, -1, context)

    def tokens(
        self, source: str | None = None, column: str | None = None, limit: int | None = None
    ) -> Tokens:
        """Return a sample of a source, or else the run's validation set."""
        documents, limit = self._documents(source, column, limit)
        return documents.joined(self.tokenizer.end_of_text, limit)

    def _documents(
        self, source: str | None, column: str | None, limit: int | None
    ) -> tuple[ValidationSet, int]:
        """Return the documents, and the most tokens of them that are scored."""
        if source:
            settings = DataSettings(source, column or DataSettings.column)
            limit = limit or settings.validation_tokens
            sample = draw_sample(Corpus(find_source(source), settings, self.tokenizer), limit + 1)
            if not sample.order:
                raise DataError(f"{source} holds no text")
            return ValidationSet.of(sample, limit + 1, self.tokenizer), limit
        if self.data is None:
            raise JobError("an export has no validation set; name a text with --source")
        held_out = self.data.validation_tokens // self.context * self.context
        return self.validation_set or self._drawn_again(self.data), min(limit or held_out, held_out)

    def _drawn_again(self, settings: DataSettings) -> ValidationSet:
        """Return the validation set of a run that has no copy of it."""
        known = None if settings.validation_source else self.source
        found = find_source(settings.validation_source or settings.source, known, settings.version)
        if known and (changes := found.record.changes_since(known, settings.version)):
            raise DataError(f"{settings.source} is not as it was in training: {changes[0]}")
        return draw_validation_set(Corpus(found, settings, self.tokenizer))

    def continuation(self, prompt: str, tokens: int, **sampling: Any) -> str:
        """Continue a prompt for up to so many tokens, or to the end of the document."""
        end, choices = self.tokenizer.end_of_text, self.tokenizer.text_vocab_size
        start = [end, *self.tokenizer.encode([prompt])[0].tolist()]
        sampled = generate(self.model, start, self.context, choices, **sampling)
        added = takewhile(end.__ne__, islice(sampled, tokens))
        # The prompt stands as it was typed, which a tokenizer may not give back.
        return (
            prompt
            + self.tokenizer.decode([*start[1:], *added])[len(self.tokenizer.decode(start[1:])) :]
        )


def _exported_tokenizer(path: Path, config: dict[str, Any]) -> Tokenizer:
    definition = path.read_bytes()
    tokenizer = TrainedTokenizer(
        definition, vocabulary.name_of(json.loads(definition), config["end_of_text"])
    )
    tokenizer.fingerprint = config.get("tokenizer_fingerprint", tokenizer.fingerprint)
    return tokenizer
