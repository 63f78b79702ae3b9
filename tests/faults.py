"""Kill a two-rank run at random moments, and check that it ends as the unbroken run does.

    python tests/faults.py --kills 50 --engine deepspeed --s3

Each launch gets a new working folder, cache and temporary folder, so it has only the run folder to
go on. With --s3 that is on a server on loopback, which is also stopped in the middle of saves.
"""

import argparse
import random
import tempfile
import time
from collections import Counter
from contextlib import nullcontext, suppress
from pathlib import Path

import psutil
from helpers import (
    assert_same_run,
    kill_all,
    sentences,
    small,
    started,
    torchrun,
    wait_until,
    workers,
    write_jsonl,
)
from s3_server import S3Server

from slotstack.checkpoints.folder import Folder
from slotstack.trainer.run.status import read_status


def saves(run):
    """The files of each save that was begun, by step."""
    folder = Folder(f"{run}/checkpoints")
    return {int(name.removeprefix("step_")): (folder / name).names() for name in folder.names()}


def newest_save(run):
    return max(Folder(f"{run}/checkpoints").names(), default="")


def launch_and_kill(arguments, run, draw, s3):
    """What happened, or None if the run finished first."""
    before = newest_save(run)
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home,
        started(arguments, 2, cwd=home, SLOTSTACK_CACHE=home, TMPDIR=home) as process,
    ):
        events = []
        if draw.random() < 0.1:
            wait_until(lambda: len(workers(process)) == 2, process)
            time.sleep(draw.uniform(0, 8))
            events.append("early")
        else:
            wait_until(lambda: newest_save(run) > before or process.poll() is not None, seconds=600)
            if s3 and draw.random() < 0.25:
                s3.stop()
                time.sleep(draw.uniform(1, 4))
                s3.start()
                events.append("after the server was stopped")
            time.sleep(draw.expovariate(8))
        victim = draw.choice(["rank 0", "rank 1", "all"])
        if process.poll() is not None:
            assert process.returncode == 0, process.stdout.read()
            return None
        with suppress(psutil.NoSuchProcess, IndexError):  # it is finishing
            if victim == "all":
                kill_all(process)
            else:
                sorted(workers(process), key=lambda each: each.pid)[int(victim[-1])].kill()
        process.communicate(timeout=120)
    if any("manifest.json" not in files for files in saves(run).values()):
        events.append("leaving a save unfinished")
    return [victim, *events]


def survive(folder, engine, kills, seed=0, s3=None, steps=60):
    """Runs as many runs as it takes to spend the kills, and returns a tally of them."""
    draw, tally = random.Random(seed), Counter()
    source = write_jsonl(folder / "corpus.jsonl", sentences(1500))
    settings = [f"engine.name={engine}", f"train.steps={steps}", "checkpoint.every_steps=2"]
    torchrun(small(folder / "unbroken", source, *settings), 2)
    while tally["kills"] < kills:
        run = s3.new_bucket() + "/run" if s3 else folder / f"run{tally['runs']}"
        arguments = small(run, source, *settings)
        while tally["kills"] < kills and (events := launch_and_kill(arguments, run, draw, s3)):
            tally.update(["kills", *events])
        torchrun(arguments, 2)
        assert_same_run(run, folder / "unbroken")
        assert read_status(Folder(str(run))).state == "done"
        tally["runs"] += 1
    return tally


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--engine", choices=["ddp", "deepspeed"], default="ddp")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--s3", action="store_true")
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, S3Server() if asked.s3 else nullcontext() as s3:
        tally = survive(Path(scratch), asked.engine, asked.kills, asked.seed, s3, 4 * asked.kills)
    print("every run ended bit for bit as the unbroken one:", dict(tally))
