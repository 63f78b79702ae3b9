"""Do a two-rank run harm at random moments, and check that it ends as the unbroken run does.

    unshare --mount python tests/faults.py --faults 125 --engine deepspeed [--s3]

Without --s3 the run is on a small tmpfs. A launch has a new working folder and temporary folder,
and half of the time a new cache, as on another machine.
"""

import argparse
import random
import shutil
import tempfile
import time
import uuid
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
from helpers import (
    SmallDisk,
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

from slotstack.trainer.run.folder import RunFolder
from slotstack.trainer.run.status import read_status

SIDE_FILES = (
    "metrics.jsonl",
    "job.yaml",
    "source.json",
    "status.json",
    "validation.json",
    "validation_set.safetensors",
)
ON_DISK = {"kill": 3, "kill early": 1, "pause": 4, "take over": 1, "delete": 7, "fill": 4}
ON_S3 = {
    "kill": 2,
    "kill early": 1,
    "pause": 3,
    "take over": 2,
    "delete": 7,
    "expire": 3,
    "outage": 2,
}


class Launch:
    def __init__(self, arguments, stack, cache):
        home = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        self.key = uuid.uuid4().hex
        environment = {"SLOTSTACK_CACHE": cache, "TMPDIR": home, "AWS_ACCESS_KEY_ID": self.key}
        self.process = stack.enter_context(started(arguments, 2, cwd=home, **environment))

    @property
    def has_ended(self):
        return self.process.poll() is not None

    def signal(self, name):
        with suppress(psutil.NoSuchProcess):
            top = psutil.Process(self.process.pid)
            for member in (top, *top.children(recursive=True)):
                with suppress(psutil.NoSuchProcess):
                    getattr(member, name)()


class Campaign:
    """One run, and a method for each fault. A launch that ends is followed by another."""

    def __init__(self, url, arguments, folder, draw, tally, s3, disk):
        self.run, self.arguments, self.folder = RunFolder(url), arguments, folder
        self.draw, self.tally, self.s3, self.disk = draw, tally, s3, disk
        self.stack, self.launch, self.cache, self.excuses = ExitStack(), None, None, set()

    def start(self):
        if not self.cache or self.draw.random() < 0.5:
            self.cache = tempfile.mkdtemp(dir=self.folder)
        self.tally["launches"] += 1
        return Launch(self.arguments, self.stack, self.cache)

    def newest_save(self):
        return max((self.run / "checkpoints").names(), default="")

    def goes_on(self):
        """Wait until a launch begins a second new save, or return False if the run is done."""
        while True:
            self.launch = self.launch or self.start()
            for _ in range(2):
                before = self.newest_save()
                wait_until(
                    lambda b=before: self.newest_save() > b or self.launch.has_ended, None, 600
                )
            if not self.launch.has_ended:
                time.sleep(self.draw.expovariate(10))
                return True
            if self.collect() == 0:
                return False

    def collect(self):
        """Return the exit code of a launch that has ended, which must have had a good reason."""
        process, self.launch = self.launch.process, None
        output = process.communicate(timeout=300)[0]
        excuses, self.excuses = self.excuses, set()
        assert not process.returncode or any(each in output for each in excuses), output
        self.tally["stopped at the bound"] += "error: could not save" in output
        self.tally["took up a local copy"] += "taking up step" in output
        self.stack.close()
        return process.returncode

    def kill(self):
        victim, process = self.draw.choice([0, 1, None]), self.launch.process
        with suppress(psutil.NoSuchProcess, IndexError):  # it is finishing
            if victim is None:
                kill_all(process)
            else:
                sorted(workers(process), key=lambda each: each.pid)[victim].kill()
        self.excuses.add("")
        self.collect()
        begun = (self.run / "checkpoints").names()
        self.tally["left a save unfinished"] += len(begun) > len(self.run.checkpoints.steps())

    def kill_early(self):
        """Stop the launch as a preemption would, and kill the next as it starts."""
        self.launch.process.terminate()
        self.excuses.add("stopped at step")
        self.excuses.add("SignalException")
        self.collect()
        self.launch = self.start()
        wait_until(lambda: len(workers(self.launch.process)) == 2)
        time.sleep(self.draw.uniform(0, 12))
        self.kill()

    def pause(self):
        self.launch.signal("suspend")
        time.sleep(self.draw.uniform(0.1, 3))
        self.launch.signal("resume")

    def take_over(self):
        """Pause a launch until another has taken the run and saved, and then wake it."""
        old = self.launch
        old.signal("suspend")
        self.run.remove(".lock")  # as another host may not see it
        self.launch, before = self.start(), self.newest_save()
        wait_until(lambda: self.newest_save() > before or self.launch.has_ended, None, 600)
        old.signal("resume")
        output = old.process.communicate(timeout=300)[0]
        reasons = "took over", "done: ", *self.excuses
        assert any(each in output for each in reasons), output

    def delete(self):
        for name in self.draw.sample((*SIDE_FILES, ".lock"), self.draw.randint(1, 3)):
            self.run.remove(name)

    def fill(self):
        self.disk.fill()
        time.sleep(self.draw.expovariate(4))
        self.disk.empty()
        self.excuses |= {"could not save", "could not write the metrics"}

    def expire(self):
        self.s3.expired.add(self.launch.key)
        self.excuses.add("ExpiredToken")
        self.collect()

    def outage(self):
        self.s3.stop()
        time.sleep(self.draw.uniform(1, 4))
        self.s3.start()


def survive(folder, engine, faults, seed, steps, s3=None, disk=None):
    """Train as many runs as it takes to spend the faults, and return a tally."""
    draw, tally, faults = random.Random(seed), Counter(), list(faults)
    source = write_jsonl(folder / "corpus.jsonl", sentences(1500))
    settings = [f"engine.name={engine}", f"train.steps={steps}", "data.passes=1000"]
    settings += ["validation.every_steps=20", "checkpoint.every_steps=4"]
    torchrun(small(folder / "unbroken", source, *settings), 2)
    while faults:
        url = f"{s3.new_bucket() if s3 else disk.path if disk else folder}/run{tally['runs']}"
        campaign = Campaign(url, small(url, source, *settings), folder, draw, tally, s3, disk)
        with campaign.stack:
            while campaign.goes_on():
                if faults and campaign.run.checkpoints.steps():
                    getattr(campaign, faults[0].replace(" ", "_"))()
                    tally[faults.pop(0)] += 1
        if not {*SIDE_FILES} <= {*campaign.run.names()}:  # deleted as the run was ending
            torchrun(campaign.arguments, 2)
        assert_same_run(url, folder / "unbroken")
        assert read_status(campaign.run).state == "done"
        tally["runs"] += 1
        print(dict(+tally), flush=True)
        if disk:
            shutil.rmtree(url)
    return tally


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=125)
    parser.add_argument("--engine", choices=["ddp", "deepspeed"], default="ddp")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--s3", action="store_true")
    asked = parser.parse_args()
    weights = ON_S3 if asked.s3 else ON_DISK
    plan = random.Random(asked.seed).choices([*weights], [*weights.values()], k=asked.faults)
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        storage = stack.enter_context(S3Server() if asked.s3 else SmallDisk(f"{scratch}/disk"))
        where = {"s3" if asked.s3 else "disk": storage}
        survive(Path(scratch), asked.engine, plan, asked.seed, asked.steps, **where)
    print("every run ended bit for bit as the unbroken one")
