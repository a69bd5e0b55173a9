"""Runs an optimizer's Python on stand-ins for the program's tensors, and traces the memory that it takes.

The optimizer holds the program's own parameters, so it can tell them by name, identity or attribute. Every torch call
gets their stand-ins, so it can change none of them. Small tensors that depend on no weight, such as step counts and
code books, have real values, since the optimizer reads them and may cache them.
"""

import contextlib
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from snugfit import _torch
from snugfit._torch import optim
from snugfit._torch.arguments import written_tensors
from snugfit.capture.rehearsal import unwatched
from snugfit.cost import meter
from snugfit.ir.spec import Spec
from snugfit.ops.shard_kinds import Kind, kind_of
from snugfit.ops.traits import MATMULS
from snugfit.optim.offloaded import is_weights_own
from snugfit.spaces.home import is_offloaded

_SMALL = 1 << 16  # bytes
_PLAIN = (Tensor, nn.Parameter, _torch.FakeTensor)
aten = torch.ops.aten


class Block(NamedTuple):
    """A storage. If it has an `owner`, it is laid out on a mesh as that weight is."""

    nbytes: int
    owner: str | None


@dataclass
class Trace:
    changes: list[Block] = field(default_factory=list)  # each allocation, and with a negative size each release
    passes: list[int] = field(default_factory=list)  # how many changes came before each forward and backward
    updates: list[tuple[str, int, int]] = field(default_factory=list)  # of single weights, by their runs of changes
    own_state: dict[str, list[Block]] = field(default_factory=dict)  # by weight, what of its state can be offloaded
    calls: int = 0  # in the last step
    traffic: Counter[str | None] = field(default_factory=Counter)  # the bytes that it moved, by their owner
    reads: list[Any] = field(default_factory=list)  # each number that Python took from a tensor
    has_guessed: bool = False  # some of those
    # For LAPACK's ops and custom ones, whose insides fakes hide: the largest tensor's elements, and the workspace.
    custom_ops: dict[_torch.OpOverload, tuple[int, int]] = field(default_factory=dict)
    gathers: bool = False  # whether it needs more than its own shard of a weight
    mixed: set[str] = field(default_factory=set)  # the weights of which it does not treat each entry by itself
    searches: bool = False  # whether it has called its closure several times in a step
    has_subclasses: bool = False
    has_updated: bool = False
    runs_on_any_device: bool = False


class Sandbox:
    """Its tensors are fake unless `shrink` makes them small. Fakes give the values that were read in a `guide`."""

    def __init__(self, shrink: Callable[[Spec], Spec] | None = None, guide: Trace | None = None) -> None:
        self.trace, self.live = Trace(), 0
        self._shrink, self._guide = shrink, guide or Trace()
        self._answers = deque(self._guide.reads)
        self._fake = optim.fake_mode()
        self._blocks: dict[int, Block] = {}
        self._stale: set[int] = set()  # real storages that a fake has been written to
        self._stand_ins: dict[int, tuple[Tensor, Tensor]] = {}  # with the original, so that nothing takes its id
        self._shapes: dict[str, torch.Size] = {}
        self._names: dict[int, str] = {}

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with _Calls(self), _Ops(self):
            yield

    def add_weight(self, name: str, parameter: Tensor, spec: Spec, is_trained: bool) -> Tensor:
        weight = nn.Parameter(self.new(self._shrink(spec) if self._shrink else spec, name), is_trained)
        vars(weight).update({key: value for key, value in vars(parameter).items() if not key.startswith("_")})
        self._stand_ins[id(parameter)], self._shapes[name] = (parameter, weight), weight.shape
        self._names[id(weight)] = name
        return weight

    def new(self, spec: Spec, owner: str | None) -> Tensor:
        with contextlib.nullcontext() if self._shrink else self._fake:
            tensor = spec.empty({})
        if self._shrink:
            tensor.copy_(torch.rand(tensor.shape))
        return self._adopt(tensor, owner)

    def owner(self, tensor: Tensor) -> str | None:
        return self._blocks[_torch.storage_id(tensor)].owner

    def note_own_state(self, name: str, weight: Tensor, tensors: list[Tensor]) -> None:
        with optim.unobserved():
            own = [each for each in tensors if is_weights_own(each, weight.shape) and each.device == weight.device]
            blocks = ((each, self._blocks.get(_torch.storage_id(each))) for each in own)
            self.trace.own_state[name] = [block for each, block in blocks if block and block.nbytes == each.nbytes]

    def name_of(self, weight: Tensor) -> str | None:
        """For one of the model's weights, or its stand-in."""
        return self._names.get(id(self.stand_in(weight)))

    def stand_in(self, tensor: Tensor, weight: Tensor | None = None) -> Tensor:
        """For a tensor from outside, which may be part of the state of `weight`. Any other stands for itself."""
        if id(tensor) in self._stand_ins:
            return self._stand_ins[id(tensor)][1]
        if self._is_own(tensor):
            return tensor
        with optim.unobserved():
            is_weights = weight is not None and tensor.shape == weight.shape
            made = self._imitate(tensor, self.stand_in(weight) if is_weights else None)  # type: ignore[arg-type]
        self._stand_ins[id(tensor)] = tensor, made
        return made

    def release(self, kept: Callable[[Tensor], bool]) -> None:
        """Forget all other stand-ins, so that they die when the optimizer drops them."""
        self._stand_ins = {key: pair for key, pair in self._stand_ins.items() if kept(pair[0])}

    def run(self, op: _torch.OpOverload, args: Any, kwargs: Any) -> Any:
        if op is aten.lift_fresh.default:  # a tensor that was just made from Python's numbers
            return self._adopt(args[0], None)
        args, kwargs = _mapped(self.stand_in, (args, kwargs))
        given = _tensors((args, kwargs))
        is_known = not any(isinstance(t, _torch.FakeTensor) or _torch.storage_id(t) in self._stale for t in given)
        if op is aten._local_scalar_dense.default:
            return self._read(args[0], is_known)
        if _torch.is_collective(op) or not (is_known and (self._shrink or self._stays_small(op, args, kwargs))):
            with self._fake:
                result = op(*args, **kwargs)
            self._stale.update(() if self._shrink else map(_torch.storage_id, written_tensors(op, args, kwargs)))
        else:
            result = op(*args, **kwargs)
        if not (op.is_view and all(map(self._is_own, _tensors(result)))):  # `to` and `reshape` may copy
            self._account(op, args, kwargs, result)
        return result

    def _imitate(self, tensor: Tensor, weight: Tensor | None) -> Tensor:
        if optim.inner_tensors(_torch.local_shard(tensor)):
            raise TypeError(f"there is no stand-in for a {type(_torch.local_shard(tensor)).__name__}")
        spec = Spec.of(tensor)
        if tensor.requires_grad:  # a weight from outside the model, or a master copy
            return nn.Parameter(self.new(self._shrink(spec) if self._shrink else spec, None))
        if weight is not None and weight.ndim:
            return self.new(spec.dense(weight.shape), self.owner(weight))
        if tensor.nbytes <= _SMALL and (type(tensor) is Tensor or is_offloaded(tensor)):
            return self._adopt(tensor.clone(), None)
        if self._shrink:
            raise ValueError(f"a tensor of shape {spec.shape} has no small stand-in")
        return self.new(spec, None)

    def _is_own(self, tensor: Tensor) -> bool:
        if type(tensor) not in _PLAIN and (parts := optim.inner_tensors(tensor)):
            return all(map(self._is_own, parts))
        return _torch.storage_id(tensor) in self._blocks

    def _stays_small(self, op: _torch.OpOverload, args: Any, kwargs: Any) -> bool:
        """Of an op on small tensors. One that draws is not run, since it would move the program's generator."""
        if torch.Tag.nondeterministic_seeded in op.tags:
            return False
        if _tensors(args) and all(each.name != "size" for each in _torch.schema(op).arguments):
            return True
        with self._fake:
            return all(tensor.nbytes <= _SMALL for tensor in _tensors(op(*args, **kwargs)))

    def _read(self, tensor: Tensor, is_known: bool) -> Any:
        guess = False if tensor.dtype == torch.bool else 1.0 if tensor.is_floating_point() else 1
        answer = self._answers.popleft() if self._answers else guess
        self.trace.has_guessed |= not is_known
        self.trace.reads.append(tensor.item() if is_known else answer if type(answer) is type(guess) else guess)
        return self.trace.reads[-1]

    def _account(self, op: _torch.OpOverload, args: Any, kwargs: Any, result: Any) -> None:
        trace, given, written = self.trace, _tensors((args, kwargs)), list(written_tensors(op, args, kwargs))
        made = [] if written else _tensors(result)
        for index, tensor in enumerate(made):
            self._adopt(tensor, self._inherited(op, tensor, args, index))
        touched = {key: self._blocks[key] for key in map(_torch.storage_id, given + made)}
        if op.overloadpacket in MATMULS and result.itemsize == 2:  # a library may copy each matrix, to float32
            self._borrow(2 * sum(block.nbytes for block in touched.values()))
        if (op.namespace != "aten" or "linalg" in op.__name__) and given and not _torch.is_collective(op):
            self._account_custom(op, args, kwargs, max(tensor.numel() for tensor in given))
        trace.has_updated |= any(isinstance(tensor, nn.Parameter) or self.owner(tensor) for tensor in written)
        trace.gathers |= any(self._is_gathered(op, tensor, args) for tensor in given)
        trace.mixed.update(self._mixed(op, given))
        if op.__name__.startswith("_fused_") and kind_of(op) is Kind.FOREACH:  # the CPU's kernels copy a strided tensor
            self._borrow(max((each.nbytes for each in args[0] if each.is_cpu and not each.is_contiguous()), default=0))
        trace.calls += 1
        for block in touched.values():
            trace.traffic[block.owner] += block.nbytes * (2 if written else 1)  # what changes is read and written

    def _mixed(self, op: _torch.OpOverload, given: list[Tensor]) -> Iterator[str]:
        is_elementwise = kind_of(op) in (Kind.POINTWISE, Kind.FOREACH, Kind.FACTORY)
        for tensor in given:
            if (owner := self.owner(tensor)) and not (is_elementwise and tensor.shape == self._shapes[owner]):
                yield owner

    def _is_gathered(self, op: _torch.OpOverload, tensor: Tensor, args: Any) -> bool:
        """On a mesh only some ops work on shards, and of those only a reduction of all entries works on a view."""
        if not (owner := self.owner(tensor)):
            return False
        kind, shape = kind_of(op), self._shapes[owner]
        is_total = kind is Kind.REDUCTION and len(args) <= 2 and tensor.numel() == shape.numel()
        return kind is Kind.OTHER or not (tensor.shape == shape or is_total or kind is Kind.FACTORY)

    def _inherited(self, op: _torch.OpOverload, tensor: Tensor, args: Any, index: int) -> str | None:
        """On a mesh a result is sharded like an operand of its shape, and else whole on each rank."""
        is_foreach = op.__name__.startswith("_foreach_")
        operands = _tensors([each[index] if is_foreach and isinstance(each, list) else each for each in args])
        owned = [(each, owner) for each in operands if (owner := self.owner(each))]
        is_product = op.overloadpacket in MATMULS
        found = next((owner for _, owner in owned if tensor.shape == self._shapes[owner] and not is_product), None)
        self.trace.gathers |= is_product or (not found and any(1 < each.numel() <= tensor.numel() for each, _ in owned))
        return found

    def _account_custom(self, op: _torch.OpOverload, args: Any, kwargs: Any, elements: int) -> None:
        """Its workspace is measured on real tensors, and taken to grow with their size."""
        if elements > self.trace.custom_ops.get(op, (0, 0))[0]:
            copies = _mapped(torch.clone, (args, kwargs)) if self._shrink else None
            self.trace.custom_ops[op] = elements, meter.rise(lambda: op(*copies[0], **copies[1])) if copies else 0
        if op in self._guide.custom_ops:
            measured_at, workspace = self._guide.custom_ops[op]
            self._borrow(workspace * elements // measured_at)

    def _borrow(self, nbytes: int) -> None:
        self.trace.changes += [Block(nbytes, None), Block(-nbytes, None)]

    def _adopt(self, tensor: Tensor, owner: str | None) -> Tensor:
        if (key := _torch.storage_id(tensor)) not in self._blocks:
            storage = tensor.untyped_storage()
            self._blocks[key] = Block(storage.nbytes(), owner)
            self._change(self._blocks[key])
            weakref.finalize(storage, _freed, weakref.ref(self), key)
        return tensor

    def _change(self, block: Block) -> None:
        self.trace.changes.append(block)
        self.live += block.nbytes


def _freed(reference: "weakref.ref[Sandbox]", key: int) -> None:
    if sandbox := reference():
        block = sandbox._blocks.pop(key)
        sandbox._stale.discard(key)
        sandbox._change(block._replace(nbytes=-block.nbytes))


class _Calls(TorchFunctionMode):
    """Also sees what is no op, such as reading a shape, assigning `.data` and adding a hook."""

    def __init__(self, sandbox: Sandbox) -> None:
        super().__init__()
        self._sandbox = sandbox

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._sandbox.trace.has_updated |= function == Tensor.data.__set__  # type: ignore[attr-defined]
        args, kwargs = _mapped(self._sandbox.stand_in, (args, kwargs or {}))
        return function(*args, **kwargs)


class _Ops(_torch.TorchDispatchMode):
    def __init__(self, sandbox: Sandbox) -> None:
        super().__init__()
        self._sandbox = sandbox

    def __torch_dispatch__(self, op: _torch.OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace in ("prim", "profiler"):
            return op(*args, **(kwargs or {}))
        if any(kind not in _PLAIN for kind in types):  # such as quantised state, whose own ops then come here
            self._sandbox.trace.has_subclasses = True
            return NotImplemented
        with optim.unobserved(), contextlib.nullcontext() if _torch.is_random(op) else unwatched():
            return self._sandbox.run(op, args, kwargs or {})


def _mapped(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    """Torch's pytrees would take most of a trial's time."""
    if type(tree) in (list, tuple):
        return type(tree)([_mapped(function, each) for each in tree])
    if type(tree) is dict:
        return {key: _mapped(function, each) for key, each in tree.items()}
    return function(tree) if isinstance(tree, Tensor) else tree


def _tensors(tree: Any) -> list[Tensor]:
    found: list[Tensor] = []
    _mapped(found.append, tree)  # type: ignore[arg-type]
    return found
