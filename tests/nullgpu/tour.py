"""A rank that takes a job through a spike, a save and a resume, under each engine in turn.

torchrun tour.py FOLDER [key=value ...]
"""

import sys

from slotstack.trainer.config.job_file import load_job
from slotstack.trainer.distributed.ranks import Ranks
from slotstack.trainer.loop import train
from slotstack.trainer.monitoring.spikes import SpikeDetector

SET_UPS = {
    "ddp": ["engine.name=ddp"],
    "muon": ["engine.name=ddp", "optimizer.name=muon"],
    "zero1": ["engine.name=deepspeed"],
    "zero2": ["engine.name=deepspeed", "engine.zero_stage=2"],
}

if __name__ == "__main__":
    # Every norm reads as zero here, so one step is declared a spike.
    observe = SpikeDetector.observe

    def with_a_spike(detector, step, gradient):
        detector._norm.is_far_below = lambda _: step == 3
        detector._norm.add(1)
        return observe(detector, step, gradient)

    SpikeDetector.observe = with_a_spike
    ranks = Ranks()
    for name, set_up in SET_UPS.items():
        for limit in ("run.stop_at_step=4", "run.stop_at_step=null"):
            settings = [*sys.argv[2:], *set_up, f"run.dir={sys.argv[1]}/{name}", limit]
            train(load_job("tiny", settings), ranks)
    ranks.close()
