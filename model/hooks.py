"""Hooks read or change a model for the length of a block, and then leave it as it was."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial

from torch import Tensor, nn

Hook = Callable[[Tensor], Tensor | None]  # returns the activation to go on with, or None to keep it


class HookPoint(nn.Identity):
    """A hook point gives an activation a name, at which torch's hooks can read or replace it."""

    @property
    def is_hooked(self) -> bool:
        # nnsight registers no hook, and gives each module a `forward` of its own instead.
        forward = self._forward_hooks or self._forward_pre_hooks or "forward" in vars(self)
        return bool(forward or self._backward_hooks or self._backward_pre_hooks)


@contextmanager
def hooked(model: nn.Module, hooks: Mapping[str, Hook]) -> Iterator[None]:
    """Call each hook with the output of the submodule that has its name."""
    with ExitStack() as stack:
        for name, hook in hooks.items():
            on_output = partial(_on_output, hook)
            stack.enter_context(model.get_submodule(name).register_forward_hook(on_output))
        yield


def _on_output(hook: Hook, _module: nn.Module, _inputs: object, output: Tensor) -> Tensor | None:
    return hook(output)


@contextmanager
def replaced(model: nn.Module, parameters: Mapping[str, Tensor]) -> Iterator[None]:
    """Put other values in the place of some parameters, without writing to the originals."""
    with ExitStack() as stack:
        for path, value in parameters.items():
            owner, _, name = path.rpartition(".")
            module = model.get_submodule(owner)
            stack.callback(setattr, module, name, module.get_parameter(name))
            setattr(module, name, nn.Parameter(value, requires_grad=False))
        yield


def ablated(model: nn.Module, name: str, columns: slice) -> AbstractContextManager[None]:
    """Make some columns of one matrix read as zero."""
    matrix = model.get_parameter(name).detach().clone()
    matrix[:, columns] = 0
    return replaced(model, {name: matrix})
