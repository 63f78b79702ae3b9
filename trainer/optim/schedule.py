"""The learning rate warms up, stays stable and decays, as a function of the step alone."""

import math
from dataclasses import dataclass
from typing import Literal

Decay = Literal["sqrt", "cosine"]


@dataclass(frozen=True)
class Schedule:
    peak: float
    steps: int
    warmup_steps: int
    decay_steps: int
    decay: Decay = "sqrt"
    floor: float = 0  # the share of the peak that the decay heads for

    @property
    def last_stable_step(self) -> int:
        return self.steps - self.decay_steps

    def lr(self, step: int) -> float:
        """Return the learning rate of a step from 1 on. It is never zero, so none is wasted."""
        if step < self.warmup_steps:
            return self.peak * step / self.warmup_steps
        decayed = max(0, step - self.last_stable_step) / (self.decay_steps + 1)
        lost = math.sqrt(decayed) if self.decay == "sqrt" else math.sin(math.pi / 2 * decayed) ** 2
        return self.peak * (1 - (1 - self.floor) * lost)
