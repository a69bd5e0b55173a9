"""The module that `compile` returns."""

import contextlib
import functools
import os
import types
from collections.abc import Callable, Iterator
from typing import Any, Self

from torch import Tensor, nn

from snugfit import _torch
from snugfit.capture.call import Call
from snugfit.errors import PlanError
from snugfit.report.plan import Plan
from snugfit.runtime.dispatch import Dispatcher

_SHARED = (*_torch.REGISTRIES, "_non_persistent_buffers_set")


class Planned:
    """What a compiled module and a whole training step have in common."""

    _dispatcher: Dispatcher

    @property
    def plan(self) -> Plan:
        """The plan for the example inputs."""
        return self.plans[0]

    @property
    def plans(self) -> list[Plan]:
        """Every plan made so far, oldest first."""
        return list(self._dispatcher.plans)

    def gathered(self) -> contextlib.AbstractContextManager[None]:
        """A context without gradients, in which the model itself has plain weights, for evaluation and `generate`."""
        return self._dispatcher.gathered()

    def full_state_dict(self, scratch: str | os.PathLike[str] | None = None) -> dict[str, Tensor]:
        """The model's plain weights on rank 0's CPU, and an empty dict on other ranks. All ranks must call it.

        On a mesh they are backed by an unnamed file in the folder `scratch`, by default the system's temporary one.
        """
        from snugfit.distributed import whole_weights  # importing DTensor takes a second

        return whole_weights.full_state_dict(self._dispatcher.model, self._dispatcher.ranks, scratch)


class CompiledModule(Planned, nn.Module):
    """Runs the model's step by plan. It shares the model's parameters, buffers, children and mode."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        super().__init__()
        vars(self).update({name: vars(dispatcher.model)[name] for name in _SHARED}, _dispatcher=dispatcher)
        del vars(self)["training"]  # so that it is the model's

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._dispatcher.run(Call.of(args, kwargs))

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Say that another micro-batch follows, so that gathered weights stay where the budget has room for them.

        Gradients are summed over ranks all the same, since unsummed ones would take the room of the whole model.
        """
        self._dispatcher.kept.is_wanted = True
        yield

    def train(self, mode: bool = True) -> Self:
        original(self).train(mode)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return original(self).state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return original(self).load_state_dict(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """The model's other attributes, such as its `config`, can be read and set here too."""
        if name.startswith("__") or "_dispatcher" not in vars(self):
            raise AttributeError(name)
        return getattr(original(self), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "forward":
            vars(self)[name] = _through_the_plan(value, self._dispatcher)
        elif name in vars(self) or hasattr(type(self), name):
            object.__setattr__(self, name, value)
        else:
            setattr(original(self), name, value)

    def __reduce_ex__(self, _protocol: Any) -> Any:
        raise TypeError("a compiled module cannot be copied or pickled. Use its state_dict(), or the model itself")


def _through_the_plan(forward: Callable[..., Any], dispatcher: Dispatcher) -> Callable[..., Any]:
    """Trainers assign to `forward`. Some wrap it, as for autocast, and some replace it, which would skip the plan."""
    if isinstance(forward, types.MethodType):  # accelerate takes the method apart again
        return types.MethodType(_through_the_plan(forward.__func__, dispatcher), forward.__self__)

    @functools.wraps(forward)
    def checked(*args: Any, **kwargs: Any) -> Any:
        calls, first_node = dispatcher.calls, _torch.last_autograd_number()
        result = forward(*args, **kwargs)
        if dispatcher.calls == calls and _torch.last_autograd_number() != first_node:
            raise PlanError(
                f"the compiled module's forward was replaced by {getattr(forward, '__qualname__', forward)}, which "
                "runs the model outside the plan and its budget. Replace the model's own forward and then compile, or "
                "give that function to compile as forward="
            )
        return result

    return checked


def original(model: nn.Module) -> nn.Module:
    """The model itself, whether or not it comes compiled."""
    return vars(model)["_dispatcher"].model if isinstance(model, CompiledModule) else model  # type: ignore[no-any-return]
