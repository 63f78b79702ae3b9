"""`spawn` starts ranks on this host, as torchrun does."""

import logging
import os
import sys
from collections.abc import Sequence

import torch
from torch.distributed import run
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from ..trainer.distributed import container


def rank_count(asked: int | None) -> int:
    return asked or max(1, torch.cuda.device_count())


def spawn(module: str, arguments: Sequence[str], ranks: int) -> int:
    """Run a module on each rank and return the exit code, without torchrun's own traceback."""
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, container.cores() // ranks)))
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "300")  # time to save after a signal
    options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    # -P keeps the working folder's files from shadowing libraries.
    command = ["--no-python", sys.executable, "-P", "-m", module, *arguments]
    try:
        run.run(run.parse_args([*options, *command]))
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if failure.exitcode > 0:
            return failure.exitcode
        print(f"error: rank {rank} was killed by {failure.signal_name()}", file=sys.stderr)
        return 1
    except SignalException as error:
        return 128 + error.sigval
    return 0
