"""A digest of all that an executable depends on, apart from how much memory is free.

Code that is neither torch's nor snugfit's could change unseen. The model's Python is no such risk, since the tape shows
what it did. But a custom op, a checkpoint policy or a rule runs inside the compiler, so a job with one has no key.
"""

import enum
import functools
import hashlib
import os
import re
import sys
import types
from collections.abc import Iterator
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import Any

import torch

from snugfit import _torch, lazy
from snugfit._torch import inductor
from snugfit._torch.flags import function_modes, kernel_flags
from snugfit.capture.step_graph import source_specs
from snugfit.capture.tape.tape import Tape
from snugfit.job import Job
from snugfit.ops.rule import CUSTOMIZED

_SETTINGS = (
    "TORCHINDUCTOR_",
    "TORCH_CUDNN",
    "TORCH_BLAS",
    "ATEN_",
    "ONEDNN_",
    "DNNL_",
    "MKL_",
    "CUBLAS",
    "CUDNN_",
    "CXX",
)
_OWN = ("torch", "snugfit", "builtins")
_VALUES = (
    bool,
    int,
    float,
    complex,
    range,
    str,
    bytes,
    type(None),
    type(...),
    enum.Enum,
    torch.nn.attention.SDPBackend,
)
_TORCH_VALUES = (torch.dtype, torch.device, torch.layout, torch.memory_format)
_BUILT_INS = (
    types.BuiltinFunctionType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.GetSetDescriptorType,
)


class _Foreign(Exception):
    """A value whose name does not tell what it does."""


def key_of(job: Job) -> str | None:
    """A saved plan has none either, since it must be checked against the model."""
    if job.saved or any(op.startswith("aten.") for op in map(str, CUSTOMIZED)):
        return None
    try:
        parts = [*_machine(job.device), *_request(job), *_options(job), *_tape(job.request.tape)]
    except _Foreign:
        return None
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).hexdigest()


def _machine(device: torch.device) -> Iterator[object]:
    yield _own_source(), sys.version, torch.__version__, torch.version.git_version, torch.version.cuda
    yield sorted(torch.cpu.get_capabilities().items()), torch.backends.cpu.get_cpu_capability()
    if device.type == "cuda":
        yield torch.cuda.get_device_name(device), torch.backends.cudnn.version()
    yield kernel_flags(), _named(function_modes()), torch.get_default_dtype()
    yield sorted(item for item in os.environ.items() if item[0].startswith(_SETTINGS) and "CACHE_DIR" not in item[0])


def _request(job: Job) -> Iterator[object]:
    request = job.request
    yield type(request.model).__name__, source_specs(request), request.form.inputs, request.shapes, request.batch_dims
    yield [(each.requires_grad, lazy.is_lazy(each)) for each in request.state.parameters.values()]
    update = request.update
    yield sorted(job.piecewise), update and (update.needs_norm, update.holds_gradients, update.reason, update.by_weight)
    yield request.earlier, request.larger_sizes, job.rows, sorted(job.trained), job.held, job.is_first, job.is_world


def _options(job: Job) -> Iterator[object]:
    options = job.options
    yield options.asked, options.backend, options.batch_dims, options.batch, options.pins, options.cluster
    if options.spaces.rooms:
        yield [(space, *room[1:]) for space, room in options.spaces.rooms.items()], options.spaces.is_asked_for
        yield job.homes, job.weight_facts, sorted(job.optimizer.whole.own_state.items()) if job.request.update else None
    yield inductor.settings() if options.fusing else None
    try:
        yield _named(options.optimizer)
    except _Foreign:  # a live optimizer, or the user's own, is known by what a trial step shows
        profile = job.optimizer
        yield profile.update_costs(profile.wholes, options.cluster.device) if job.update else None
        yield (
            replace(profile.whole, reads=[])
            if options.cluster.shape
            else profile.cost(profile.wholes, options.cluster.device)
        )


def _tape(tape: Tape) -> Iterator[object]:
    calls = {call: number for number, call in enumerate(dict.fromkeys(step.signature.call for step in tape.steps))}
    yield _named(list(calls))
    yield [(calls[step.signature.call], step.operands, step.results) for step in tape.steps]
    origins = repr([(*origin[:-1], _named(origin.selective)) for origin in tape.origins])
    yield re.sub(r"ipykernel_\d+", "", origins)  # a notebook's cells lie in a new folder after each restart
    yield tape.sources, tape.outputs, tape.late_outputs, tape.grad_enabled


def _named(value: Any) -> Any:
    """The value in a form whose `repr` is the same in every process."""
    if isinstance(value, _VALUES + _TORCH_VALUES):
        return value
    if isinstance(value, tuple | list):
        return type(value).__name__, list(map(_named, value))
    if type(value) is functools.partial and isinstance(value.func, type):  # an optimizer with its options
        return _named([value.func, value.args, sorted(value.keywords.items())])
    if isinstance(value, _torch.OpOverload | _torch.OpOverloadPacket) and str(value).startswith(("aten.", "prims.")):
        return str(value)
    if isinstance(value, types.MethodWrapperType):  # such as the getter of `Tensor.mT`
        return _named(value.__self__), value.__name__
    if isinstance(value, (type, types.FunctionType, *_BUILT_INS)) and _home(value).partition(".")[0] in _OWN:
        return _home(value), value.__qualname__, value.__name__, list(_callees(value, set()))
    if is_dataclass(value) and _home(type(value)).startswith("snugfit."):
        return [_named(getattr(value, each.name)) for each in fields(value)]
    raise _Foreign


def _callees(function: Any, seen: set[int]) -> Iterator[tuple[str, str]]:
    """Torch's own Python runs inside one call of the tape, and may wrap the user's function or call a patched one."""
    if not isinstance(function, types.FunctionType) or id(function) in seen:
        return
    seen.add(id(function))
    scope, names = function.__globals__, function.__code__.co_names
    modules = [vars(each) for each in map(scope.get, names) if isinstance(each, types.ModuleType)]
    spaces = [scope, vars(torch.Tensor), *(each for each in modules if each["__name__"].startswith("torch"))]
    wrapped = [cell.cell_contents for cell in function.__closure__ or ()]
    for callee in filter(callable, [*wrapped, *(space.get(name) for name in names for space in spaces)]):
        if _home(callee).partition(".")[0] not in (*_OWN, "typing", "collections", "warnings"):
            raise _Foreign
        yield _home(callee), getattr(callee, "__qualname__", "")
        if _home(callee) in ("torch.nn.functional", "torch.functional", _home(function)):
            yield from _callees(callee, seen)


def _home(value: Any) -> str:
    """The module that a callable's code is from. A wrapper's `__module__` is that of what it wraps."""
    return str(getattr(value, "__globals__", {}).get("__name__") or getattr(value, "__objclass__", value).__module__)


@functools.cache
def _own_source() -> str:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.blake2b(b"".join(path.read_bytes() for path in files)).hexdigest()
