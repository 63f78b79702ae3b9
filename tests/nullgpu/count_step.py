"""A rank that trains a job on the null GPU, prints the counts of one step as JSON, and exits.

torchrun count_step.py JOB [key=value ...]
"""

import json
import os
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import torch
from counting import counted
from torch._dynamo.utils import counters

from slotstack.tools.bench.trial import train_quietly, trial_job
from slotstack.trainer import memory
from slotstack.trainer.config.job_file import load_job
from slotstack.trainer.distributed.ranks import Ranks
from slotstack.trainer.run.context import Run

WARM_STEPS = 11  # DistributedDataParallel times its first ten, and waits for that


def count_between_batches(job):
    """Count all that the loop does from asking for one batch to asking for the next."""
    next_batch, counting, counts = Run.next_batch, ExitStack(), []

    def watched(run):
        if run.step == WARM_STEPS:
            counts.append(counting.enter_context(counted()))
        elif counts:
            counting.close()
            finish(job, run.engine, *counts)
        return next_batch(run)

    Run.next_batch = watched


def finish(job, engine, step):
    """Tell a pass from the rest of the step, by counting a step with twice as many passes."""
    loss = engine.step_loss
    passes, rows = loss.split.accumulation_steps(job.batch_rows), loss.split.micro_batch
    step |= {"micro_batch": rows, "graphs": counters["stats"]["unique_graphs"]}
    step["peak_bytes"] = torch.cuda.max_memory_allocated()
    batch = torch.zeros(2, 2 * job.batch_rows, job.data.context, dtype=torch.int32, device="cuda")
    with counted() as doubled:
        engine.update(engine.backward(batch), 1e-3)
    for key in ("eager_bytes", "eager_launches", "triton_bytes", "triton_launches"):
        step[f"{key}_a_pass"] = (doubled[key] - step[key]) / passes
        step[f"{key}_once"] = 2 * step[key] - doubled[key]
    step["estimated_bytes"] = memory.needed_bytes(loss, job.data.context)
    by_rank = engine.ranks.all_gather(step)
    if engine.ranks.is_rank0:
        print(json.dumps(by_rank), file=sys.__stdout__, flush=True)
    engine.ranks.all_reduce_max(0)
    os._exit(0)  # a save would only write gigabytes of zeros


if __name__ == "__main__":
    ranks = Ranks()
    asked, folder = load_job(sys.argv[1], sys.argv[2:]), Path(tempfile.mkdtemp(dir="."))
    job = ranks.run_on_rank0(lambda: trial_job(asked, 100, 50_257, folder))
    count_between_batches(job)
    train_quietly(job, ranks)
