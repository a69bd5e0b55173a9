"""What a torch call does, apart from values. It is found once, on fake tensors, and serves every call like it."""

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snugfit import _torch
from snugfit._torch import pytree
from snugfit._torch.tape import is_from_a_custom_op
from snugfit.capture.indexing import with_positions_selected
from snugfit.capture.recurrent import RecurrentDropout
from snugfit.capture.stand_in_kernels import FAKE_KERNELS, traceable_path
from snugfit.capture.tape import arguments
from snugfit.capture.tape.arguments import Number, Tokens
from snugfit.capture.tape.origins import user_line
from snugfit.capture.tape.settings import Settings
from snugfit.capture.tape.stand_in import Metadata, metadata_of
from snugfit.errors import CaptureError

# Questions about a tensor and notes for a profiler, which leave nothing to run.
SILENT_NAMESPACES = ("prim", "profiler")
SILENT = (torch.ops.aten._assert_tensor_metadata.default,)


@dataclass(frozen=True)
class Call:
    """A function with all its arguments but the tensors' values."""

    function: Callable[..., Any]
    tokens: Tokens  # of the positional arguments, and then of the keywords
    keywords: tuple[str, ...]
    settings: Settings

    @functools.cached_property
    def name(self) -> str:
        """Such as "add" for `torch.add`, `Tensor.add_` and `aten.add.Tensor`."""
        return str(getattr(self.function, "__name__", "")).partition(".")[0].strip("_")

    @functools.cached_property
    def _leaves(self) -> tuple[tuple[Metadata, ...], tuple[Number, ...]]:
        return arguments.leaves(self.tokens)

    @property
    def operands(self) -> tuple[Metadata, ...]:
        return self._leaves[0]

    @property
    def numbers(self) -> tuple[Number, ...]:
        return self._leaves[1]

    @functools.cached_property
    def outline(self) -> Hashable:
        return self.function, tuple(map(arguments.outlined, self.tokens)), self.keywords, self.settings

    def bound(self, tensors: Iterable[Any], numbers: Iterable[Any] | None = None) -> tuple[list[Any], dict[str, Any]]:
        next_tensor, next_number = iter(tensors).__next__, iter(self.numbers if numbers is None else numbers).__next__
        values = arguments.filled(self.tokens, lambda _: next_tensor(), lambda _: next_number())
        count = len(values) - len(self.keywords)
        return values[:count], dict(zip(self.keywords, values[count:], strict=True))

    def on(self, tensors: Iterable[Any], numbers: Iterable[Any] | None = None) -> Any:
        args, kwargs = self.bound(tensors, numbers)
        if self.function in (Tensor.__getitem__, Tensor.__setitem__):
            args[:2] = with_positions_selected(*args[:2])
        with traceable_path(self.function):
            return self.function(*args, **kwargs)


class Result(NamedTuple):
    metadata: Metadata
    aliases: int | None = None  # the operand whose memory it shares
    is_operand: bool = False  # whether it is that very object


class Draw(NamedTuple):
    """A random ATen op, with `Metadata` for its tensors."""

    op: _torch.OpOverload
    args: Any
    kwargs: Any
    device: torch.device


def is_draw(op: _torch.OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Attention counts as random even without dropout."""
    if not _torch.is_random(op):
        return False
    formals = _torch.schema(op).arguments
    defaults = {formal.name: formal.default_value for formal in formals}
    return bool({**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}.get("dropout_p", 1))


@dataclass(frozen=True, eq=False)
class Signature:
    """Operands are the call's tensors, and are named by their order."""

    call: Call
    results: tuple[Result, ...] = ()
    pack: Callable[[Sequence[Any]], Any] | None = None  # makes the answer of the results, unless it is just one
    reads: tuple[int, ...] = ()  # the operands whose values matter, unlike that of `zeros_like`
    writes: tuple[tuple[int, Metadata], ...] = ()  # those that it changes, each as it is afterwards
    draws: tuple[Draw, ...] = ()
    has_effect: bool = False  # even if nothing uses its results
    has_python_backward: bool = False  # it is a custom op, whose registered backward may read anything
    needs_autograd: bool = False  # it deals in gradients, so only a plan can run it

    is_plain: bool = field(init=False)  # it only makes one new tensor or view

    def __post_init__(self) -> None:
        is_plain = not (self.pack or self.writes or self.draws or self.results[0].is_operand)
        object.__setattr__(self, "is_plain", is_plain)

    @property
    def is_question(self) -> bool:
        return not (self.results or self.writes or self.has_effect)

    @functools.cached_property
    def outline(self) -> Hashable:
        """Equal only for calls that differ in sizes and numbers at most, and that a tape needs for the same reasons."""
        return _short_name((self.call.outline, self.has_effect, *[at for at, _ in self.writes]))


@functools.lru_cache(maxsize=1 << 14)
def _short_name(_outline: Hashable) -> object:
    """It is hashed and compared by identity, which is far faster."""
    return object()


class Inference:
    def __init__(self) -> None:
        self._mode = _torch.SymbolicSizes().mode

    def signature(self, call: Call) -> Signature:
        with torch.inference_mode(False):
            operands = list(map(self._fake, call.operands))
            storages = list(map(_torch.storage_id, operands))
            with (
                self._mode,
                _torch.enable_python_dispatcher(),
                call.settings.allowing_masks().applied(),
                RecurrentDropout(),
                _Watcher() as seen,
            ):
                answer = call.on(operands)
            leaves, tree = pytree.tree_flatten(answer)
            results = [Result(_described(each), *aliasing(each, operands, storages)) for each in tensors_in(answer)]
        seen.read.update(storages[result.aliases] for result in results if result.aliases is not None)
        written = [at for at, storage in enumerate(storages) if storage in seen.written]
        rest = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        return Signature(
            call,
            tuple(results),
            None if isinstance(answer, Tensor) else functools.partial(_packed, rest, tree),
            reads=tuple(at for at, storage in enumerate(storages) if storage in seen.read),
            writes=tuple((at, _described(operands[at])) for at in written),
            draws=tuple(seen.draws),
            has_effect=seen.has_effect and not written,
            has_python_backward=any(map(is_from_a_custom_op, leaves)),
        )

    def _fake(self, like: Metadata) -> Tensor:
        """One that needs a gradient is no leaf, since a leaf could not be changed in place."""
        span = sum((size - 1) * step for size, step in zip(like.shape, like.stride, strict=True) if size)
        memory = torch.empty_strided([like.offset + span + 1], [1], dtype=like.dtype, device="meta")
        fake = _torch.FakeTensor(self._mode, memory.as_strided(like.shape, like.stride, like.offset), like.device)
        return _Computed.apply(torch.empty(0, requires_grad=True), [fake]) if like.requires_grad else fake  # type: ignore[no-any-return]


def aliasing(result: Tensor, operands: Sequence[Tensor], storages: list[int]) -> tuple[int | None, bool]:
    """The last two fields of a `Result`. `storages` are those that the operands had before the call."""
    storage = _torch.storage_id(result)
    if storage not in storages:
        return None, False
    at = storages.index(storage)
    return at, result is operands[at]


def tensors_in(answer: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(answer) if isinstance(leaf, Tensor)]


class _Watcher(_torch.TorchDispatchMode):
    """Notes the storages that ops read and write."""

    def __init__(self) -> None:
        super().__init__()
        self.read, self.written, self.draws = set[int](), set[int](), list[Draw]()
        self.has_effect = False

    def __torch_dispatch__(self, op: _torch.OpOverload, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace in SILENT_NAMESPACES or op in SILENT:
            return op(*args, **kwargs)
        if _torch.is_collective(op):
            raise CaptureError(
                f"{user_line()}: the model calls the collective {op.name()} itself. "
                "Give snugfit the plain model and mesh=, and it adds the collectives"
            )
        formals, name = _torch.schema(op).arguments, op.overloadpacket.__name__
        given = dict(zip((formal.name for formal in formals), args, strict=False)) | kwargs
        for formal in formals:
            storages = [_torch.storage_id(each) for each in tensors_in(given.get(formal.name))]
            if not (formal.name == "self" and (name.endswith("_like") or name.startswith("new_"))):
                self.read.update(storages)
            if formal.alias_info and formal.alias_info.is_write:
                self.written.update(storages)
        answer = FAKE_KERNELS.get(op, op)(*args, **kwargs)
        self.has_effect |= answer is None
        if is_draw(op, args, kwargs):
            args, kwargs = pytree.tree_map_only(Tensor, metadata_of, (args, kwargs))
            self.draws.append(Draw(op, args, kwargs, tensors_in(answer)[0].device))
        return answer


class _Computed(torch.autograd.Function):
    @staticmethod
    def forward(_ctx: Any, _anchor: Tensor, held: list[Tensor]) -> Tensor:
        return held[0]


def _described(fake: Tensor) -> Metadata:
    if fake.layout != torch.strided or fake.is_nested:
        raise CaptureError(f"{user_line()}: the model makes a sparse tensor, whose size depends on the data")
    return metadata_of(fake, int(fake.storage_offset()))


def _packed(leaves: Sequence[Any], tree: Any, tensors: Sequence[Any]) -> Any:
    in_turn = iter(tensors)
    return pytree.tree_unflatten([next(in_turn) if leaf is Tensor else leaf for leaf in leaves], tree)
