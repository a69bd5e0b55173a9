"""Every private torch API that snugfit uses, each with the reason. Checked on torch 2.11 to 2.14."""
# ruff: noqa: F401 (many names are imported for the rest of the package)

import functools
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import CodeType
from typing import Any
from unittest import mock

import sympy
import torch
from torch import fx

# Without the Python dispatcher, batch norm hides its mutation and many ops refuse symbolic sizes.
from torch._dispatch.python import enable_python_dispatcher

# The type of an ATen op, which is what a graph's nodes call.
from torch._ops import OpOverload, OpOverloadPacket

# Tensors without memory, on which the model is run to capture it, and what they raise when asked for values.
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    UnsupportedOperatorException,
    in_kernel_invocation_manager,
)
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, DimDynamic, ShapeEnv
from torch.fx.experimental.symbolic_shapes import statically_known_true as is_always

# Nested containers, including those that libraries such as transformers register.
from torch.utils import _pytree as pytree

# The one way to see every ATen op that runs, those of backward included, and to make a real tensor meanwhile.
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as modes_off

# Size expressions use torch's own sympy functions, which only this printer can turn into Python.
from torch.utils._sympy import functions as size_functions
from torch.utils._sympy.functions import FloorDiv, Mod
from torch.utils._sympy.printers import PythonPrinter

REGISTRIES = ("_parameters", "_buffers", "_modules")  # a module's attributes that hold those by name
_FIRST_HOOK = -1  # a key that no handle has


def schema(op: OpOverload) -> torch.FunctionSchema:
    """The names, defaults and mutations of an op's arguments."""
    return op._schema


def is_collective(op: OpOverload) -> bool:
    return op.namespace in ("c10d", "_c10d_functional")


def finish_collective(result: Any) -> None:
    """Wait for the op that has returned this: a boxed `Work`, or of a functional one the tensors."""
    leaves = pytree.tree_leaves(result)
    works = [torch.distributed.Work.unbox(each) for each in leaves if isinstance(each, torch.ScriptObject)]
    for work in works:
        work.wait()
    for tensor in () if works else leaves:
        torch.ops._c10d_functional.wait_tensor(tensor)


def is_random(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())


def expression(number: Any) -> Any:
    """The sympy expression of a symbolic int, float or bool."""
    return number.node.expr


def hint(number: Any) -> Any:
    """A symbolic number's value in the example."""
    return number.node.hint


def is_plain_fake(value: object) -> bool:
    """Whether it is a fake tensor that carries no values for constant folding."""
    return isinstance(value, FakeTensor) and value.constant is None


def dispatches_itself(tensor: torch.Tensor) -> bool:
    """Whether its class has a `__torch_dispatch__` of its own."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def storage_id(tensor: torch.Tensor) -> int:
    """Equal for two tensors exactly when they share memory. Fake tensors have no address to compare."""
    return torch.Tensor.untyped_storage(tensor)._cdata


def gradient_hooks(tensor: torch.Tensor) -> tuple[dict[int, Any], dict[int, Any]]:
    """The live dicts of the hooks that run before a leaf's gradient is accumulated, and after."""
    return tensor._backward_hooks or {}, tensor._post_accumulate_grad_hooks or {}


def runs_hooks_in_backward(tensor: torch.Tensor) -> bool:
    """Whether the tensor has any gradient hook besides that of `hook_first`."""
    return any(key != _FIRST_HOOK for hooks in gradient_hooks(tensor) for key in hooks)


def hooks_see_gradient(tensor: torch.Tensor) -> bool:
    """The same for the hooks that are given the gradient before it is accumulated."""
    return any(key != _FIRST_HOOK for key in gradient_hooks(tensor)[0])


def hook_first(tensor: torch.Tensor, hook: Callable[[Any], Any]) -> None:
    """Run `hook` before the user's hooks. It replaces the one that an earlier call has given."""
    tensor.register_hook(torch.utils.hooks.unserializable_hook(hook)).remove()  # which leaves the dict attached
    hooks: Any = tensor._backward_hooks
    hooks[_FIRST_HOOK] = hook
    for key in [key for key in hooks if key != _FIRST_HOOK]:  # autograd runs them in insertion order
        hooks[key] = hooks.pop(key)


def version(tensor: torch.Tensor) -> int:
    """Rises with each in-place change, which is how autograd notices a stale saved tensor."""
    return tensor._version


def local_shard(tensor: torch.Tensor) -> torch.Tensor:
    """A DTensor's own piece, without the autograd node that `to_local` costs on every call."""
    return getattr(tensor, "_local_tensor", tensor)


def shard_layout(tensor: torch.Tensor) -> Any:
    """A DTensor's mesh and placements, or None."""
    spec = getattr(tensor, "_spec", None)
    return spec and (spec.mesh, spec.placements)


def replicas_of(tensor: torch.Tensor) -> int:
    """How many ranks hold the same piece of a DTensor."""
    mesh, placements = shard_layout(tensor) or (None, ())
    return math.prod(mesh.size(axis) for axis, each in enumerate(placements) if each.is_replicate())  # type: ignore[union-attr]


def sharded_like(like: Any, local: torch.Tensor) -> torch.Tensor:
    """`local` as this rank's piece of a tensor like `like`, if that is a DTensor. `from_local` is far slower."""
    return type(like)(local, like._spec, requires_grad=False) if hasattr(like, "_local_tensor") else local


def take_over_shard(tensor: Any, other: Any) -> None:
    """Give a DTensor the layout and the piece of another of its shape, so that all who hold it see the change."""
    tensor._local_tensor, tensor._spec = other._local_tensor, other._spec


def root_mesh(mesh: Any) -> Any:
    """The mesh that this one is a slice of, or else itself."""
    return mesh._get_root_mesh()


def move_hooks(old: torch.Tensor, new: torch.Tensor) -> None:
    """Give a parameter's gradient hooks to its replacement. The dicts are shared, so handles still remove them."""
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if (hooks := getattr(old, name)) is not None:
            setattr(new, name, hooks)


def last_autograd_number() -> int:
    """The sequence number of the newest autograd node, which ties a backward op to the forward op it serves."""
    return torch.autograd._get_sequence_nr() - 1


def running_autograd_node() -> Any:
    return torch._C._current_autograd_node()


def running_autograd_number() -> int | None:
    node = running_autograd_node()
    return None if node is None else node._sequence_nr()


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1  # type: ignore[no-any-return]


def will_run(node: Any) -> bool:
    """Whether the backward that is running reaches an autograd node."""
    return torch._C._will_engine_execute_node(node)  # type: ignore[no-any-return]


def after_backward(callback: Callable[[], None]) -> None:
    """Run the callback at the end of the running backward, unless that raises."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def autocast_off() -> Any:
    """A context without autocast on any device, and much cheaper than `torch.autocast`."""
    return torch._C._DisableAutocast()


def one_dnn_linear(rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """`linear` by oneDNN. No public call reaches it for dense float32 tensors."""
    return torch.ops.mkldnn._linear_pointwise.default(rows, weight, bias, "none", [], "")  # type: ignore[no-any-return]


def registries(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """The live dicts of a module's parameters, buffers and children."""
    return module._parameters, module._buffers, module._modules


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    """The live dict, or an empty one for a module that is half built or keeps its parameters in TorchScript."""
    found = vars(module).get("_parameters")
    return found if isinstance(found, dict) else {}


def name_after(wrapper: torch.nn.Module, module: torch.nn.Module) -> None:
    """Make the wrapper give the module's class name to those who ask torch for it, as transformers does."""
    wrapper._get_name = module._get_name  # type: ignore[method-assign]


def standard_decompositions(ops: Sequence[Any]) -> dict[Any, Callable[..., Any]]:
    """Torch's own expansions of the given ops into simpler ones."""
    from torch._decomp import get_decompositions

    return dict(get_decompositions(ops))


def fake_twin(fake: FakeTensor) -> FakeTensor:
    """Another fake tensor with the same metadata. Any op would derive the symbolic facts about its strides anew."""
    with in_kernel_invocation_manager(fake.fake_mode):
        return FakeTensor(fake.fake_mode, fake, fake.fake_device)


def sizes_unguarded(fake: Any) -> Any:
    """A context in which branching on the fake tensor's symbolic sizes puts no condition on them."""
    return fake.fake_mode.shape_env.suppress_guards()


class SymbolicSizes:
    """A fake-tensor mode with symbolic sizes, and the conditions that running code has put on them."""

    def __init__(self) -> None:
        self._env = ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
        self._made: list[Any] = []
        self._examples: dict[sympy.Expr, sympy.Integer] = {}
        self.mode = FakeTensorMode(shape_env=self._env, allow_non_fake_inputs=True)
        self.mode.cache_enabled = False  # with symbolic sizes, filling the cache costs more than it saves
        self.mode._allow_unsafe_data_ptr_access = False  # or a kernel from outside torch would get a null pointer

    def new(self, example: int) -> Any:
        """A fresh size. Torch fixes one whose example is 0 or 1."""
        from torch._dynamo.source import LocalSource

        source = LocalSource(f"size_{len(self._made)}")
        symbol = self._env.create_symbol(example, source, dynamic_dim=DimDynamic.DYNAMIC)
        self._made.append(self._env.create_symintnode(symbol, hint=example, source=source))
        self._examples[symbol] = sympy.Integer(example)
        return self._made[-1]

    def of(self, size: sympy.Expr) -> Any:
        """The symbolic int of an expression."""
        return self._env.create_symintnode(size, hint=int(size.xreplace(self._examples)))

    def age(self, size: sympy.Expr) -> int:
        """Lower for an expression whose first symbol was made earlier."""
        return next(at for at, symbol in enumerate(self._examples) if symbol in size.free_symbols)

    def replaced(self, size: sympy.Expr) -> sympy.Expr:
        """With what is known by now of its symbols."""
        return self._env.replace(size)

    def guards(self) -> list[Any]:
        """All that running code has needed to be true."""
        return [guard.expr for guard in self._env.guards]

    def equalities(self) -> list[tuple[Any, Any]]:
        """The pairs of expressions that running code needed to be equal. Torch substitutes only the simplest."""
        guards = (self._env.replace(guard.expr) for guard in self._env.guards)
        return [(guard.lhs, guard.rhs) for guard in guards if isinstance(guard, sympy.Eq)]

    def condition(self) -> "Condition":
        """That other values, one for each size made, take the path that the examples took."""
        return Condition(self._env.produce_guards_expression(self._made, ignore_static=False) or "True")


@dataclass(frozen=True)
class Condition:
    """On some sizes, in the Python of torch's guards."""

    source: str

    @classmethod
    def equal_to(cls, sizes: Iterable[int]) -> "Condition":
        return cls(f"list(L.values()) == {list(sizes)}")

    @functools.cached_property
    def _code(self) -> CodeType:
        return compile(self.source, "<condition>", "eval")

    def __call__(self, sizes: Sequence[int]) -> bool:
        return bool(eval(self._code, SYMPY_INTERP, {"L": {f"t{at}": size for at, size in enumerate(sizes)}}))


def size_function(name: str) -> Any:
    """The class of an expression of sizes. Some of torch's own have the names of sympy's."""
    return getattr(size_functions, name, None) or getattr(sympy, name, None)


def wrap_matrix_optimizers(wrap: Callable[[Any], Any]) -> None:
    """Replace the functions that the steps of Adafactor and Muon call, with lists of weights, gradients and state."""
    for name in ("adafactor", "muon"):
        module = sys.modules[f"torch.optim._{name}"]
        setattr(module, name, wrap(getattr(module, name)))


def autograd_functions_announced(announce: Callable[[Any, Any], None]) -> Any:
    """A context in which `Function.apply` first calls `announce(function, ctx)`, as it makes the `ctx`.

    `apply` itself cannot be patched: users hold references to it, and since torch 2.14 it is written in C++.
    """
    base = torch.autograd.function.BackwardCFunction
    return mock.patch.object(base, "__init__", lambda ctx: announce(ctx._forward_cls, ctx))


class CustomCodeGen(fx.graph.CodeGen):
    """Lets a graph bring its own Python. The hook for that, and the fields of its result, vary between releases."""

    def write(self, nodes: Sequence[fx.Node], root: str) -> tuple[str, dict[str, Any]]:
        """Source that defines `forward`, and the globals that it needs."""
        raise NotImplementedError

    def _gen_python_code(self, nodes: Any, root_module: str, namespace: Any, **_options: Any) -> Any:
        source, names = self.write(list(nodes), root_module)
        return replace(fx.Graph().python_code(root_module), src=source, globals=names)


@contextmanager
def allocation_log() -> Iterator[list[int]]:
    """The bytes of each allocation (positive) and release (negative) by this thread, filled in on exit.

    The CPU allocator keeps no statistics, and the public profiler takes far longer to start and stop.
    """
    from torch.autograd import _disable_profiler_legacy, _enable_profiler_legacy, profiler_legacy

    log: list[int] = []
    _enable_profiler_legacy(profiler_legacy.profile(profile_memory=True).config())
    try:
        yield log
    finally:
        events: list[Any] = [
            event for thread in _disable_profiler_legacy() for event in thread if event.kind() == "memory_alloc"
        ]
        events.sort(key=lambda event: event.start_us())
        log += [event.cpu_memory_usage() + event.cuda_memory_usage() for event in events]


def profiler_is_running() -> bool:
    """Only one profiler can run at a time, so `allocation_log` must then move to another thread."""
    return torch.autograd._profiler_enabled()
