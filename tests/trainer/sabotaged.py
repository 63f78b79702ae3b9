"""A rank whose gradient, on the last rank only, is NaN at the steps in NAN_STEPS."""

import os
import sys

from slotstack.trainer.accumulation import GradientSums
from slotstack.trainer.launch import run_rank
from slotstack.trainer.loop import Trainer

if __name__ == "__main__":
    train_on, unfold = Trainer._train_on, GradientSums.unfold

    def spoiled(self, part, last):
        gradients = unfold(self, part, last)
        if part.prefix == "2.":
            gradients["down"][0] = float("nan")
        return gradients

    def sabotaged(self, batch):
        ranks = self._run.ranks
        is_last = ranks.rank == ranks.world_size - 1
        is_bad = is_last and str(self._run.step) in os.environ["NAN_STEPS"].split()
        GradientSums.unfold = spoiled if is_bad else unfold
        return train_on(self, batch)

    Trainer._train_on = sabotaged
    run_rank("tiny", sys.argv[1:])
