"""These functions build a job's model, step and engine on every rank."""

from collections.abc import Mapping

from torch import Tensor

from ..model import LanguageModel
from ..model.catalog import build_on_meta, fill
from ..model.fast import FAST_PATHS
from ..model.fast.jit import compile_error
from .config.job import Job
from .distributed import hardware
from .distributed.ddp import DDPEngine
from .distributed.engine import Engine
from .distributed.ranks import Ranks
from .distributed.zero import ZeroEngine
from .errors import JobError
from .memory import largest_micro_batch
from .step import FastStepLoss, Split, StepLoss


def engine_at(
    job: Job, vocab_size: int, weights: Mapping[str, Tensor] | None, ranks: Ranks
) -> Engine:
    """Build the engine, and give every rank's model the weights that rank 0 passes."""
    require_compiler(job, ranks)
    model = build_on_meta(job.model, vocab_size)
    on_device = {
        name: ranks.broadcast(weights[name] if weights else None, blank.shape, blank.dtype)
        for name, blank in model.state_dict().items()
    }
    return make_engine(make_step_loss(fill(model, on_device), job, ranks), job, ranks)


def require_compiler(job: Job, ranks: Ranks) -> None:
    """Raise on every rank if the job compiles and any rank cannot."""
    if job.train.compile and (
        causes := [*filter(None, ranks.all_gather(compile_error(ranks.device)))]
    ):
        raise JobError(
            f"torch.compile does not work here: {causes[0]}\nIt needs g++ and Python's headers "
            "(on Debian and Ubuntu: apt install g++ python3-dev). Or set train.compile=false"
        )


def auto_precision(ranks: Ranks) -> str:
    """Return bf16 if every rank's device has it in hardware, and else fp32."""
    (any_lacks_it,) = ranks.all_reduce_max(not hardware.has_fast_bf16(ranks.device))
    return "fp32" if any_lacks_it else "bf16"


def make_step_loss(model: LanguageModel, job: Job, ranks: Ranks) -> StepLoss:
    precision, most = job.train.precision, job.train.micro_batch
    dtype = hardware.DTYPES[auto_precision(ranks) if precision == "auto" else precision]
    if most == "auto":
        memory = hardware.usable_memory(ranks.device)
        (negated,) = ranks.all_reduce_max(-largest_micro_batch(model, dtype, job, memory))
        most = -negated
    split = Split.even(ranks.rank, ranks.world_size, job.batch_rows, most)
    kind = FastStepLoss if type(model) in FAST_PATHS else StepLoss
    return kind(model, split, dtype, job.train.compile, job.train.recompute)


def make_engine(step_loss: StepLoss, job: Job, ranks: Ranks) -> Engine:
    return (ZeroEngine if job.engine.name == "deepspeed" else DDPEngine)(step_loss, job, ranks)
