"""`spawn` starts ranks on this host, as torchrun does."""

import logging
import os
import re
import sys
from collections.abc import Sequence

import torch
from torch.distributed import run
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.elastic.rendezvous import RendezvousError

from ..trainer.distributed import container
from ..trainer.errors import JobError

_ALONE = "--standalone", "--local-addr=127.0.0.1"


def rank_count(asked: int | None) -> int:
    return asked or max(1, torch.cuda.device_count())


def across_hosts(nnodes: str, endpoint: str | None, restarts: int) -> list[str]:
    """Return torchrun's options for a launch on several hosts, which may come and go."""
    if not re.fullmatch(r"[1-9]\d*(:[1-9]\d*)?", nnodes) or not endpoint:
        raise JobError("several hosts need --nnodes N or MIN:MAX, and --rdzv-endpoint HOST:PORT")
    # Or a host that joins late would wait for an address that only the first round is given.
    os.environ.setdefault("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    rendezvous = ["--rdzv-backend=c10d", f"--rdzv-endpoint={endpoint}", "--rdzv-id=slotstack"]
    return [f"--nnodes={nnodes}", f"--max-restarts={restarts}", *rendezvous]


def spawn(module: str, arguments: Sequence[str], ranks: int, hosts: Sequence[str] = _ALONE) -> int:
    """Run a module on each rank and return the exit code, without torchrun's own traceback."""
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, container.cores() // ranks)))
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "300")  # time to save after a signal
    options = [*hosts, f"--nproc-per-node={ranks}"]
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
    except RendezvousError as error:
        print(f"error: the hosts could not meet: {error}", file=sys.stderr)
        return 75
    except SignalException as error:
        return 128 + error.sigval
    return 0
