"""A rank whose gradient, on the last rank only, is NaN at the steps in NAN_STEPS."""

import itertools
import os
import sys

from slotstack.trainer.launch import run_rank
from slotstack.trainer.step import StepLoss

if __name__ == "__main__":
    accumulate, steps = StepLoss._accumulate, itertools.count(1)

    def sabotaged(self, inputs, targets):
        loss, gradients = accumulate(self, inputs, targets)
        is_bad = str(next(steps)) in os.environ["NAN_STEPS"].split()
        if is_bad and self.split.rank == self.split.ranks - 1:
            gradients[-1][0] = float("nan")
        return loss, gradients

    StepLoss._accumulate = sabotaged
    run_rank("tiny", sys.argv[1:])
