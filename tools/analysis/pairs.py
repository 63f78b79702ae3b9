"""A minimal pair is two inputs that differ in one token, and so in their answer."""

import re
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...data.probes import LAGS
from ...data.seeding import Purpose, SeededGenerator
from ...trainer.errors import JobError
from .subject import Subject

_PAIRS = 64
_LEAD_IN = 32  # tokens before the furthest that a probe looks back


@dataclass(frozen=True)
class Pairs:
    """Index 0 is the old side, which is run, and 1 the new, from which heads are patched in."""

    inputs: Tensor  # (2, pairs, length); the answer follows the last position
    answers: Tensor  # (2, pairs)

    def chosen(self, which: Tensor) -> "Pairs":
        return Pairs(self.inputs[:, which], self.answers[:, which])


def for_probe(subject: Subject, name: str) -> Pairs | None:
    """Make a probe's pairs. There are none for `self`, or where the context is too short."""
    at = min(LAGS[name] + _LEAD_IN, subject.context - 1)
    if name == "self" or at < max(1, LAGS[name]):
        return None
    generator, text = SeededGenerator(Purpose.MINIMAL_PAIRS), subject.text.astype(np.int64)
    tries = 8 * _PAIRS  # few windows suit `dup`
    old = text[generator.below(len(text) - at, tries)[:, None] + np.arange(at + 1)]
    old[:, at] = subject.probe_ids[name]
    others = text[generator.below(len(text), tries)]
    places, is_sound = np.full(tries, 0 if name == "first" else at - LAGS[name]), True
    if name == "dup":
        asked = old[:, at - 1]
        earlier = np.where(old[:, : at - 1] == asked[:, None], np.arange(at - 1), -1)
        places = earlier.max(axis=1, initial=-1) + 1
        is_sound = (places > 0) & (places < at - 1) & (others != asked)
    answers, new = np.stack([old[range(tries), places], others]), old.copy()
    new[range(tries), places] = others
    kept = np.flatnonzero(is_sound & (answers[0] != answers[1]))[:_PAIRS]
    arrays = np.stack([old, new])[:, kept], answers[:, kept]
    return (
        Pairs(*(torch.from_numpy(each).to(subject.device) for each in arrays))
        if len(kept)
        else None
    )


def from_prompts(subject: Subject, old: str, new: str) -> Tensor:
    """Encode two prompts, (2, 1, length). Each starts a document, and may name a probe."""
    tokenizer, marks = subject.tokenizer, {f"<|{n}|>": i for n, i in subject.probe_ids.items()}

    def encoded(prompt: str) -> list[int]:
        ids = [tokenizer.end_of_text]
        for part in filter(None, re.split(r"(<\|\w+\|>)", prompt)):
            ids += [marks[part]] if part in marks else tokenizer.encode([part])[0].tolist()
        return ids

    a, b = encoded(old), encoded(new)
    if len(a) != len(b):
        raise JobError(f"the prompts have {len(a) - 1} and {len(b) - 1} tokens; they need as many")
    if (differing := np.count_nonzero(np.subtract(a, b))) != 1:
        raise JobError(f"the prompts differ in {differing} tokens; a minimal pair differs in one")
    if len(a) > subject.context:
        raise JobError(f"the prompts have {len(a) - 1} tokens, and {subject.context - 1} fit")
    return torch.tensor([[a], [b]], device=subject.device)
