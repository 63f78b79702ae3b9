"""This is the entry point of one rank. A shipped job's first line calls `main`."""

import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NoReturn

from ..data.cache import cache_folder
from ..data.errors import CacheError, Outage
from .errors import EXPLAINED, exit_code


def keep_compiled_code() -> None:
    """Keep compiled code in our cache, as a restart may empty torch's temporary folder.

    Call it before the compiler is imported.
    """
    if "TORCHINDUCTOR_CACHE_DIR" not in os.environ:
        with suppress(CacheError):
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache_folder("compiled"))


def main() -> None:
    """Train the job file that Python is running, with the overrides on its command line."""
    # A child that some library spawns runs its parent's main file again.
    if multiprocessing.current_process().name == "MainProcess":
        run_rank(sys.argv[0], sys.argv[1:])


def run_rank(job_name: str, overrides: Sequence[str]) -> NoReturn:
    launched = time.monotonic()

    def work() -> None:
        from .config.job_file import load_job
        from .distributed.ranks import Ranks
        from .loop import train
        from .run.hosts import precedence

        job = load_job(job_name, overrides)
        # After an error the process just exits, as closing would wait for peers that may be dead.
        ranks = Ranks(job.run.hang_minutes, precedence(job.run.dir))
        train(job, ranks, launched)
        ranks.close()
        if ranks.is_left_behind:  # torchrun starts the ranks again only after a failure
            raise Outage("another host was told to stop; torchrun goes on without it if it can")

    as_rank(work)


def as_rank(work: Callable[[], None]) -> NoReturn:
    """Be one rank's whole process: do the work, tell of any error, and exit."""
    from .monitoring.progress import log_to_console, say

    log_to_console()
    code = 0
    try:
        keep_compiled_code()
        work()
    except EXPLAINED as error:
        # Every rank has this error. The others leave quietly and with 0, as a failure would make
        # torchrun kill the one that speaks.
        if os.environ.get("LOCAL_RANK", "0") == "0":
            say(f"error: {error}", is_error=True)
            code = exit_code(error)
    except KeyboardInterrupt:
        code = 130
    except Exception:
        say(traceback.format_exc().rstrip(), is_error=True)
        code = 1
    # All that is ours is closed. Python's own exit would wait for any download, upload or
    # collective that a dead peer has left hanging.
    with suppress(OSError):
        sys.stdout.flush()
    os._exit(code)


if __name__ == "__main__":
    run_rank(sys.argv[1], sys.argv[2:])
