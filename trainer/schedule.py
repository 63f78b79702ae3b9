"""Warm-up, stable, decay: the learning rate as a function of the step alone."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Schedule:
    peak: float
    steps: int
    warmup_steps: int
    decay_steps: int

    @property
    def last_stable_step(self) -> int:
        return self.steps - self.decay_steps

    def lr(self, step: int) -> float:
        """Steps count from 1. Neither the first nor the last is wasted on a rate of zero."""
        if step < self.warmup_steps:
            return self.peak * step / self.warmup_steps
        decayed = max(0, step - self.last_stable_step) / (self.decay_steps + 1)
        return self.peak * (1 - math.sqrt(decayed))
