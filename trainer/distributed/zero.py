"""The `deepspeed` engine runs ZeRO 1 or 2, which shard the optimizer's state over the ranks."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..config.job import Job
from ..step import StepLoss
from .engine import Engine
from .hardware import DTYPES
from .ranks import Ranks


def _data_parallel(ranks: Ranks) -> SimpleNamespace:
    """Describe the ranks to DeepSpeed, which would otherwise make a group with its own time-out."""
    return SimpleNamespace(
        get_data_parallel_group=lambda: dist.group.WORLD,
        get_data_parallel_rank=lambda: ranks.rank,
        get_data_parallel_world_size=lambda: ranks.world_size,
        get_model_parallel_group=lambda: None,
        get_model_parallel_rank=lambda: 0,
        get_model_parallel_world_size=lambda: 1,
    )


def _patch(stack: ExitStack, owner: object, name: str, replacement: object) -> None:
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, replacement)


def _span(parameter: Any) -> slice | None:
    """Return the part of the flattened parameter whose optimizer state this rank holds."""
    if parameter._hp_mapping is None:
        return None
    address = parameter._hp_mapping.lp_fragment_address
    return slice(address.start, address.start + address.numel)


def _fragment(parameter: Any, shard: Tensor) -> Tensor:
    """Return the parameter's part of a tensor that is laid out as this rank's share of a group."""
    address = parameter._hp_mapping.hp_fragment_address
    return shard.narrow(0, address.start, address.numel)


def _is_sharded(key: str, value: Tensor, like: Tensor) -> bool:
    """Say whether a piece of optimizer state has an entry for each element of its parameter."""
    return key != "step" and value.shape == like.shape


class ZeroEngine(Engine):
    is_sharded = True

    def __init__(self, step_loss: StepLoss, job: Job, ranks: Ranks) -> None:
        super().__init__(step_loss, job, ranks)
        os.environ["DS_ACCELERATOR"] = ranks.device.type
        import deepspeed

        deepspeed.utils.logger.setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", ".*all_gather_into_tensor", FutureWarning)
        # We use none of its compiled operations. Probing for them fails on a GPU without nvcc, and
        # on a CPU it would spend a minute building one.
        deepspeed.ops.__compatible_ops__ = {}
        self._utils = deepspeed.utils
        # Computing waits for one bucket before the next is sent, so a layer must not fill two.
        largest_layer = max(sum(map(Tensor.numel, each.parameters())) for each in self.model.layers)
        groups = [list(group["params"]) for group in self.optimizer.param_groups]
        self._engine, self._zero, *_ = deepspeed.initialize(
            model=step_loss,
            optimizer=self.optimizer,
            mpu=_data_parallel(ranks),
            # To DeepSpeed this is float32, with no accumulation and no clipping: those are ours.
            config={
                "train_micro_batch_size_per_gpu": 1,
                "gradient_clipping": 0,
                "zero_allow_untested_optimizer": True,
                "gradient_allreduce_op": "sum",
                "communication_data_type": self.wire if ranks.world_size > 1 else "fp32",
                "timers": {"throughput": {"enabled": False}},
                "zero_optimization": {
                    "stage": job.engine.zero_stage,
                    "overlap_comm": True,
                    "reduce_bucket_size": largest_layer,
                    "use_multi_rank_bucket_allreduce": False,  # send a gradient only to its owner
                    "compute_grad_norm": False,
                },
            },
        )
        self._patches = ExitStack()
        if self._zero.reduction_stream is not None:
            _patch(
                self._patches, deepspeed.get_accelerator(), "synchronize", self._wait_for_reductions
            )
        if ranks.world_size > 1:
            stages = deepspeed.runtime.zero.stage_1_and_2
            _patch(self._patches, stages, "all_gather_dp_groups", lambda **_: 0)
            self.optimizer.register_step_post_hook(lambda *_: self._all_gather_updates())
        # The optimizer's parameters are now this rank's part of each group, flattened.
        masters = [group["params"][0] for group in self.optimizer.param_groups]
        self._weights_of = dict(zip(masters, self._zero.bit16_groups_flat, strict=True))
        self._master_of = {p: m for m, group in zip(masters, groups, strict=True) for p in group}
        parameters = list(self.model.parameters())
        by_rank = ranks.all_gather([_span(each) for each in parameters])
        self._spans = dict(zip(parameters, zip(*by_rank, strict=True), strict=True))

    def _wait_for_reductions(self) -> None:
        """Order DeepSpeed's two streams, for which it would stop the host at each bucket."""
        torch.cuda.current_stream().wait_stream(self._zero.reduction_stream)

    @torch.no_grad()
    def _all_gather_updates(self) -> None:
        """Share how the group that was just stepped has moved, in place of its new weights.

        Nothing overlaps with this, so its size matters most. A change can be rounded to bf16 where
        a weight cannot. Its owner takes the rounded change too, so all ranks have the same weights.
        """
        ((master,),) = (group["params"] for group in self.optimizer.param_groups)
        weights = self._weights_of[master].view(self.ranks.world_size, -1)
        updates, mine = torch.empty_like(weights, dtype=DTYPES[self.wire]), self.ranks.rank
        torch.sub(master, weights[mine], out=updates[mine])
        dist.all_gather_into_tensor(updates.view(-1), updates[mine])
        master.copy_(weights.add_(updates)[mine])

    def _backward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        loss = self._engine(inputs, targets)
        self._engine.backward(loss)
        return loss

    def _local_gradients(self) -> list[Tensor]:
        return [part for group in self._zero.averaged_gradients.values() for part in group]

    def _step(self) -> None:
        self._engine.step()

    def _skip(self) -> None:
        # DeepSpeed clears its buffers only in a step, which it cuts short on an overflow.
        with ExitStack() as patches:
            _patch(patches, self._zero, "check_grad_overflow", True)
            _patch(patches, self._zero, "has_overflow", lambda *_: True)
            self._engine.step()

    def gradient_of(self, parameter: nn.Parameter) -> Tensor:
        return self._utils.safe_get_full_grad(parameter)

    def _adopt(self, parameter: nn.Parameter) -> None:
        # The next update starts from a master copy, which would not see the change.
        self._utils.safe_set_full_fp32_param(parameter, parameter.detach())

    def _get_state(self, parameter: nn.Parameter) -> Iterator[tuple[str, Tensor]]:
        master = self._master_of[parameter]
        for key, value in sorted(self.optimizer.state[master].items()):
            yield key, self._gather(parameter, value) if _is_sharded(key, value, master) else value

    def _gather(self, parameter: nn.Parameter, shard: Tensor) -> Tensor:
        # DeepSpeed's own way is to all-reduce the whole tensor, which moves several times as much.
        whole = shard.new_empty(parameter.numel())
        for owner, span in enumerate(self._spans[parameter]):
            if span and owner == self.ranks.rank:
                if self.ranks.is_rank0:
                    whole[span] = _fragment(parameter, shard)
                else:
                    dist.send(_fragment(parameter, shard), 0)
            elif span and self.ranks.is_rank0:
                dist.recv(whole[span], owner)
        return whole.view_as(parameter)

    def _set_state(self, parameter: nn.Parameter, key: str, value: Tensor) -> None:
        state = self.optimizer.state[master := self._master_of[parameter]]
        if not _is_sharded(key, value, parameter):
            state[key] = value
            return
        if key not in state:
            state[key] = value.new_zeros(master.shape)
        if span := _span(parameter):
            _fragment(parameter, state[key]).copy_(value.flatten()[span])

    def close(self) -> None:
        super().close()
        with self._patches:  # unpatched, it would wait for the device, and so for any dead peer
            self._engine.destroy()
