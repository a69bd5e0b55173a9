"""The private parts of torch that running an optimizer on stand-ins, or in parts, needs."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.optim.optimizer import _foreach_supported_types, _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils import _foreach_utils
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from snugfit._torch import modes_off

# Where an optimizer keeps the hooks around its step.
STEP_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")


def step_hooks(optimizer: Any) -> tuple[list[Callable[..., Any]], list[Callable[..., Any]]]:
    """Those before its step and those after, in order. An optimizer that is not of torch's class runs none."""
    if STEP_HOOKS[0] not in vars(optimizer):
        return [], []
    before, after = (vars(optimizer)[name].values() for name in STEP_HOOKS)
    return [*_global_optimizer_pre_hooks.values(), *before], [*after, *_global_optimizer_post_hooks.values()]


def step_without_hooks(optimizer: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """They are taken away, as a subclass's step may call a hooked one."""
    registries: list[Any] = [_global_optimizer_pre_hooks, _global_optimizer_post_hooks]
    taken = [(each, dict(each)) for each in (*registries, *map(vars(optimizer).get, STEP_HOOKS)) if each]
    try:
        for registry, _ in taken:
            registry.clear()
        optimizer.step(*args, **kwargs)
    finally:
        for registry, hooks in taken:
            registry.update(hooks)


def add_load_hook(optimizer: Any, hook: Callable[..., Any]) -> None:
    """Before its `load_state_dict`, unless it has the hook already or takes none."""
    hooks = getattr(optimizer, "_optimizer_load_state_dict_pre_hooks", None)
    if hooks is not None and hook not in hooks.values():
        optimizer.register_load_state_dict_pre_hook(hook)


def has_foreign_step(optimizer: Any) -> bool:
    """Whether `step` has been assigned to by anything but a scheduler, which only notes that it was called."""
    step = vars(optimizer).get("step")
    inner = getattr(step, "__wrapped__", None) if hasattr(step, "_wrapped_by_lr_sched") else step
    return step is not None and inner is not type(optimizer).step


def norms_of(tensors: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    return torch._foreach_norm(tensors)


def scale_all(tensors: list[torch.Tensor], factor: torch.Tensor) -> None:
    torch._foreach_mul_(tensors, factor)


def fake_mode() -> FakeTensorMode:
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    mode._allow_unsafe_data_ptr_access = False  # or a kernel from outside torch would get a null pointer
    return mode


def inner_tensors(tensor: Any) -> list[torch.Tensor]:
    """Those that a wrapper subclass is made of. Any other tensor has none."""
    if not is_traceable_wrapper_subclass(tensor):
        return []
    parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [part for part in parts if isinstance(part, torch.Tensor)]


def replace_parts(tensor: Any, convert: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """The converted tensor, or else the same wrapper subclass around converted parts."""
    if not is_traceable_wrapper_subclass(tensor):
        return convert(tensor)
    for name in tensor.__tensor_flatten__()[0]:
        if isinstance(part := getattr(tensor, name), torch.Tensor):
            setattr(tensor, name, replace_parts(part, convert))
    return tensor  # type: ignore[return-value]


@contextmanager
def unobserved() -> Iterator[None]:
    """A context without function modes or dispatch modes."""
    with torch._C.DisableTorchFunction(), modes_off():
        yield


def stand_ins_accepted(types: Iterable[type], as_on_gpu: bool) -> Any:
    """Optimizers choose between `foreach` and a loop as for plain tensors, and the program's step hooks stay silent."""
    replaced: dict[str, Any] = {
        "_foreach_supported_types": [*_foreach_supported_types, FakeTensor, *types],
        # A plan for a GPU may be made from tensors on the CPU.
        "_get_foreach_kernels_supported_devices": lambda: ["cuda", *["cpu"] * as_on_gpu],
        "_global_optimizer_pre_hooks": {},
        "_global_optimizer_post_hooks": {},
    }
    return mock.patch.multiple("torch.optim.optimizer", **replaced)


@functools.cache
def allow_foreach(cls: type[torch.Tensor]) -> None:
    """Optimizers and `clip_grad_norm_` choose their `foreach` kernels by a list of exact types."""
    _foreach_supported_types.append(cls)
    _foreach_utils._foreach_supported_types.append(cls)
