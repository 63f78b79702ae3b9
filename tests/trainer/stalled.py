"""A rank that stalls in one function. STALL is the rank, the seconds, and its owner and name."""

import os
import pkgutil
import sys
import time

import torch._dynamo  # noqa: F401 - here, so that a short watchdog need not wait for it

from slotstack.trainer.launch import run_rank

if __name__ == "__main__":
    rank, seconds, path, name = os.environ["STALL"].split()
    owner = pkgutil.resolve_name(path)
    original = getattr(owner, name)

    def stalled(*arguments, **options):
        if os.environ["RANK"] == rank:
            time.sleep(min(float(seconds), 1000))
        return original(*arguments, **options)

    setattr(owner, name, stalled)
    run_rank("tiny", sys.argv[1:])
