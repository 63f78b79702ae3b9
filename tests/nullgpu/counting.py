"""Counting what some code asks of the null GPU. This runs inside the process that is on it."""

import ctypes
import math
import re
import tempfile
from collections import Counter, defaultdict
from contextlib import contextmanager
from itertools import compress
from pathlib import Path
from unittest import mock

import torch
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_NOT_ELEMENTWISE = re.compile(r"mm|attention|empty|_unsafe_view|record_stream|set_|resize_|pin")
_OVERWRITING = re.compile(r"(_foreach_)?(copy|fill|zero)_$")
_COMPUTE_STREAM = "0"
_SHAPED_LIKE = re.compile(r"_like$|^new_")


def _bytes(values):
    """Return the size of the GPU tensors among the values, without repeats by broadcasting."""
    tensors = (each for each in tree_leaves(values) if torch.is_tensor(each) and each.is_cuda)
    return sum(
        each.element_size() * math.prod(compress(each.shape, each.stride())) for each in tensors
    )


class _EagerTraffic(TorchDispatchMode):
    """Adds up the bytes that ATen's kernels read and write, products and attention apart."""

    def __init__(self):
        super().__init__()
        self.by_operation = Counter()

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result, name = operation(*args, **kwargs or {}), operation._opname
        if operation.namespace != "aten" or operation.is_view or _NOT_ELEMENTWISE.search(name):
            return result
        if name == "copy_" and args[0].is_set_to(args[1]):
            return result
        if name == "_fused_adamw_":  # it writes the parameters and both moments
            moved = _bytes(args[:4]) + 3 * _bytes(args[0])
        elif name == "scatter_":
            moved = _bytes(args[1:])
        elif name == "embedding":
            moved = 2 * _bytes(result)
        elif _SHAPED_LIKE.search(name):
            moved = _bytes(result)
        elif _OVERWRITING.match(name):
            moved = _bytes(args)
        else:
            moved = _bytes(args) + _bytes(args[0] if name.endswith("_") else result)
        self.by_operation[name] += moved
        return result


@contextmanager
def counted():
    """Yield a dictionary that holds the block's counts once it has ended."""
    counts, launch, triton_bytes = {}, CachingAutotuner.run, Counter()

    def counting_launch(self, *args, **kwargs):
        triton_bytes[self.fn.__name__] += _bytes(args)
        return launch(self, *args, **kwargs)

    log_to = ctypes.CDLL(None).nullgpu_log_to
    with tempfile.NamedTemporaryFile() as log, _EagerTraffic() as eager:
        log_to(log.name.encode())
        with mock.patch.object(CachingAutotuner, "run", counting_launch):
            yield counts
        log_to(None)
        calls = [line.split(" ", 3) for line in Path(log.name).read_text().splitlines()]
    kinds = Counter(kind for kind, *_ in calls)
    counts |= {
        "host_waits": kinds["sync"],
        "pageable_uploads": sum(call[0] == "upload" and call[3] == "pageable" for call in calls),
        "triton_launches": kinds["triton"],
        "eager_launches": kinds["kernel"],
        "sent_bytes": sum(int(call[2]) for call in calls if call[0] == "nccl"),
        "triton_bytes": triton_bytes.total(),
        "eager_bytes": eager.by_operation.total(),
        "eager_bytes_by_operation": dict(+eager.by_operation),
        "triton_bytes_by_kernel": dict(triton_bytes),
        **_ordering(calls),
    }


def _ordering(calls):
    """Work out from streams and events what may run beside each collective.

    Each stream has a vector clock: for every stream, the last call there that it must follow.
    A race is a reduction that need not follow what was computed before it, or that the optimizer
    need not follow.
    """
    clocks, events, host = defaultdict(Counter), {}, Counter()
    collectives, products, optimizer = [], [], []
    last_computed = too_early = 0
    for number, (kind, stream, detail, *name) in enumerate(calls, start=1):
        clock = clocks[stream] = clocks[stream] | host | Counter({stream: number})
        if kind == "record":
            events[detail] = clock
        elif kind == "await":
            clocks[stream] = clock | events.get(detail, Counter())
        elif kind == "sync":
            for each in clocks.values() if name == ["device"] else [clock]:
                host |= each
        elif kind == "nccl" and "Reduce" in name[0]:
            collectives.append((stream, number, int(detail)))
            too_early += clock[_COMPUTE_STREAM] < last_computed
        elif kind == "gemm":
            products.append((number, clock))
        elif kind == "kernel" and re.search("LpNorm|FusedAdam", name[0]):
            optimizer.append(clock)
        if stream == _COMPUTE_STREAM and kind in ("kernel", "triton", "gemm"):
            last_computed = number

    too_late = sum(clock[at] < number for clock in optimizer for at, number, _ in collectives)

    def is_hidden(stream, number):
        return any(later > number > clock[stream] for later, clock in products)

    return {
        "reduced_bytes": sum(size for *_, size in collectives),
        "hidden_bytes": sum(size for *call, size in collectives if is_hidden(*call)),
        "gradient_readers": len(optimizer),
        "races": too_early + too_late,
    }
