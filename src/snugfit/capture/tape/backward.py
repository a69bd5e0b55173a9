"""The Python that belongs to backward: custom autograd functions, and hooks on tensors and on modules.

It too runs on stand-ins on every call, straight after forward's and in autograd's order. Each piece is a rule,
whose steps autograd plays when the graph is made.
"""

import functools
import inspect
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.utils.hooks import RemovableHandle

from snugfit import _torch
from snugfit._torch.tape import function_modes_disabled, is_in_transform, untraced
from snugfit.capture.tape.origins import user_line
from snugfit.capture.tape.signatures import Result, tensors_in
from snugfit.capture.tape.stand_in import Metadata, StandIn
from snugfit.capture.tape.tape import Mark
from snugfit.capture.tape.tracer import Tracer
from snugfit.errors import CaptureError

Kwargs = Mapping[str, Any]

_patching = threading.RLock()


class Rule(NamedTuple):
    """Autograd runs the latest node first, and a tensor's hooks before the node that made it."""

    node: int  # the index of the step that stands for its node
    run: Callable[[], None]
    hooks: Mapping[int, Any] | None = None  # those that it runs, if it is for a tensor's


class Node:
    """The `grad_fn` of a stand-in."""

    next_functions = ()

    def name(self) -> str:
        return "CompiledStepBackward"

    def register_hook(self, _hook: Callable[..., Any]) -> RemovableHandle:
        raise CaptureError(
            f"{user_line()}: a compiled step has no autograd node for each op, and so cannot hook one. Use the "
            "tensor's register_hook, or the module's register_full_backward_hook"
        )

    register_prehook = register_hook


class Context(FunctionCtx, Node):
    """The `ctx` of a custom function."""

    to_save: tuple[Any, ...] = ()
    dirty_tensors: Sequence[Tensor] = ()  # type: ignore[assignment]
    non_differentiable: Sequence[Tensor] = ()  # type: ignore[assignment]

    def __init__(self, function: Any, needs_input_grad: tuple[bool, ...]) -> None:
        self._forward_cls, self.needs_input_grad = function, needs_input_grad
        self._node_hooks: OrderedDict[int, Callable[..., Any]] = OrderedDict()

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        return tuple(self.to_save)

    def name(self) -> str:
        return f"{self._forward_cls.__name__}Backward"

    def register_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        return _registered(hook, self._node_hooks)


def announce(tracer: Tracer, function: Any, real_ctx: Any) -> None:
    """Divert the `forward` and `setup_context` that autograd is about to look up, this once."""
    if is_in_transform():
        return
    _patching.acquire()  # until they have been looked up
    thread, grad_enabled = threading.get_ident(), torch.is_grad_enabled()
    has_setup = function.setup_context is not torch.autograd.Function.setup_context
    names = ("forward", "setup_context") if has_setup else ("forward",)
    own = {name: vars(function).get(name) for name in names}  # None for one that it inherits
    usual = {name: getattr(function, name) for name in names}

    def restore(name: str) -> None:
        if own[name] is None:
            delattr(function, name)
        else:
            setattr(function, name, own[name])

    def forward(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return usual["forward"](*args, **kwargs)
        for name in names:
            restore(name)
        _patching.release()
        with torch.set_grad_enabled(grad_enabled):
            outputs = _applied(tracer, function, args if has_setup else args[1:], kwargs, has_setup)
        # Or autograd would return a view of an input that was changed in place.
        real_ctx.mark_dirty(
            *(each for each in tensors_in(outputs) if type(each) is StandIn and any(each is given for given in args))
        )
        if has_setup:
            function.setup_context = staticmethod(setup_context)
        return outputs

    def setup_context(*args: Any) -> None:
        if threading.get_ident() == thread:  # `_applied` has run the usual one
            restore("setup_context")
        else:
            usual["setup_context"](*args)

    function.forward = staticmethod(functools.wraps(usual["forward"])(forward))
    if has_setup:
        function.setup_context = staticmethod(setup_context)


def _applied(tracer: Tracer, function: Any, args: Sequence[Any], kwargs: Kwargs, has_setup: bool) -> Any:
    if not tracer.log.world.has_backward:
        if function.__name__ == "BackwardHookFunction":
            raise _no_hooks()
        return tracer.call(function.apply, args, kwargs)
    needs = tuple([isinstance(each, Tensor) and tracer.look_up(each)[1].requires_grad for each in args])
    ctx, is_recorded = Context(function, needs), torch.is_grad_enabled() and any(needs)
    with torch.no_grad():
        returned = function.forward(*args, **kwargs) if has_setup else function.forward(ctx, *args, **kwargs)
        if has_setup:
            function.setup_context(ctx, tuple(args), returned)
    return _with_history(tracer, ctx, args, returned) if is_recorded else returned


def _with_history(tracer: Tracer, ctx: Context, args: Sequence[Any], returned: Any) -> Any:
    """What a custom function returned, tied to its inputs by the rule for its backward."""
    needs = ctx.needs_input_grad
    outputs = list(returned) if isinstance(returned, tuple) else [returned]
    places = [at for at, output in enumerate(outputs) if isinstance(output, Tensor)]
    tensors = [outputs[at] for at in places]
    roles = [_role(ctx, tensor) for tensor in tensors]
    likes = [
        tracer.look_up(each)[1].needing_grad(role != "constant") for each, role in zip(tensors, roles, strict=True)
    ]
    rule, inputs = str(len(tracer.rules)), [each for each, needed in zip(args, needs, strict=True) if needed]
    attached = tracer.note(
        Mark.FUNCTION,
        [rule, tensors, roles, inputs, [each for each in ctx.to_save if each is not None]],
        results=tuple(Result(like, at) for at, like in enumerate(likes)),
        reads=tuple(range(len(tensors))),
    )
    for at, old, new, role in zip(places, tensors, attached, roles, strict=True):
        is_passed_on = role != "changed" and any(old is each for each in (*args, *outputs[:at]))
        if type(old) is StandIn and not is_passed_on:  # as in eager, so that a saved output has its history
            old._ref, old._metadata = new._ref, new._metadata
            tracer.stand_ins[new._ref] = weakref.ref(old)
        else:
            outputs[at] = new
        outputs[at]._node = weakref.proxy(ctx)
    run = functools.partial(_function_rule, tracer, rule, ctx, likes, places, len(outputs))
    tracer.rules.append(Rule(len(tracer.log.steps) - 1, run))
    return tuple(outputs) if isinstance(returned, tuple) else outputs[0]


def through_the_dispatcher(tracer: Tracer, function: Any, args: Sequence[Any], kwargs: Kwargs) -> Any:
    """For a custom op, which applies an autograd function if C++ too sees that an operand needs a gradient."""
    stand_ins = [each for each in tensors_in((args, kwargs)) if type(each) is StandIn and each.requires_grad]
    with function_modes_disabled():
        flagged = [Tensor.requires_grad_(each) for each in stand_ins if not Tensor.requires_grad.__get__(each)]  # type: ignore[attr-defined]
        try:
            return function(*args, **kwargs)
        finally:
            for each in flagged:
                Tensor.requires_grad_(each, False)


def _role(ctx: Context, output: Tensor) -> str:
    is_inexact = output.dtype.is_floating_point or output.dtype.is_complex
    if not is_inexact or any(output is each for each in ctx.non_differentiable):
        return "constant"
    return "changed" if any(output is each for each in ctx.dirty_tensors) else "new"


def _function_rule(
    tracer: Tracer, rule: str, ctx: Context, likes: Sequence[Metadata], places: Sequence[int], count: int
) -> None:
    received = dict(zip(places, _begin(tracer, rule, likes), strict=True))
    given, function = tuple(map(received.get, range(count))), ctx._forward_cls
    backward = function.backward if function.vjp is torch.autograd.Function.vjp else function.vjp
    returned = backward(ctx, *given)
    gradients = returned if isinstance(returned, tuple) else (returned,)
    if len(gradients) < len(ctx.needs_input_grad):
        raise RuntimeError(
            f"function {ctx.name()} returned an incorrect number of gradients "
            f"(expected {len(ctx.needs_input_grad)}, got {len(gradients)})"
        )
    pairs = zip(gradients, ctx.needs_input_grad, strict=False)
    gradients = tuple([gradient if needed else None for gradient, needed in pairs])
    for hook in ctx._node_hooks.values():
        gradients = hook(gradients, given) or gradients
    _end(tracer, [gradient for gradient, needed in zip(gradients, ctx.needs_input_grad, strict=True) if needed])


def register_hook(tracer: Tracer, function: Any, args: Sequence[Any], kwargs: Kwargs) -> Any:
    tensor, hook = args[0], args[1] if len(args) > 1 else kwargs["hook"]
    if type(tensor) is not StandIn:
        return register_on_a_leaf(tracer, function, args, kwargs)
    if not tensor.requires_grad:
        raise RuntimeError("cannot register a hook on a tensor that doesn't require gradient")
    if not tracer.log.world.has_backward:
        raise _no_hooks()
    if inspect.isfunction(hook) and inspect.getfile(hook) == torch.autograd.graph.__file__:
        raise CaptureError(
            f"{user_line()}: a compiled step has no autograd node for each op, which register_multi_grad_hook needs. "
            "Use the register_hook of each tensor"
        )
    rule, like, hooks = str(len(tracer.rules)), tensor._metadata, OrderedDict[int, Any]()
    tracer.note(Mark.HOOK, [rule, tensor], results=(Result(like, 0, is_operand=True),), has_effect=True)

    def run() -> None:
        (gradient,) = _begin(tracer, rule, [like])
        for each in hooks.values():
            gradient = gradient if (changed := each(gradient)) is None else changed
        _end(tracer, [gradient])

    tracer.rules.append(Rule(tracer.log.last_change(tensor._ref), run, hooks))
    return _registered(hook, hooks)


def register_on_a_leaf(tracer: Tracer, function: Any, args: Sequence[Any], kwargs: Kwargs) -> Any:
    """A hook on a weight or an input, which autograd runs by itself."""
    with untraced():
        tracer.log.handles.append(function(*args, **kwargs))
    return tracer.log.handles[-1]


def retain_grad(tracer: Tracer, function: Any, args: Sequence[Any], _kwargs: Kwargs) -> None:
    if type(args[0]) is not StandIn:
        return function(*args)  # type: ignore[no-any-return]
    if not args[0].requires_grad:
        raise RuntimeError("can't retain_grad on Tensor that has requires_grad=False")
    tracer.retaining.append(weakref.ref(args[0]))
    return None


def _keep_gradient(owner: "weakref.ref[StandIn]", gradient: Tensor) -> None:
    if (tensor := owner()) is not None:
        tensor._gradient = gradient


def run_rules(tracer: Tracer) -> None:
    # A retained gradient is that of the tensor's last version, after all its hooks.
    for owner in tracer.retaining:
        if (tensor := owner()) is not None and tensor.requires_grad:
            register_hook(tracer, None, [tensor, functools.partial(_keep_gradient, owner)], {})
    tracer.in_backward = True
    with torch.no_grad(), _torch.autocast_off():
        done = 0
        while pending := tracer.rules[done:]:  # a rule that runs part of the model again may add more
            done += len(pending)
            for rule in sorted(pending, key=lambda rule: (-rule.node, rule.hooks is None)):
                rule.run()
    tracer.rules.clear()


def grad(tracer: Tracer, function: Any, args: Sequence[Any], kwargs: Kwargs) -> Any:
    """`torch.autograd.grad`, as for a gradient penalty."""
    outputs, inputs = args
    if hooks := [rule.hooks for rule in tracer.rules if rule.hooks]:
        tracer.rules.append(Rule(len(tracer.log.steps), functools.partial(_refuse_removed, hooks, user_line())))
    likes = (_gradient_like(tracer.look_up(each)[1], kwargs["create_graph"]) for each in inputs)
    results = tuple(map(Result, likes))
    return tracer.note(function, [outputs, inputs], kwargs, results=results, pack=tuple, needs_autograd=True)


def accumulate(tracer: Tracer, function: Any, args: Sequence[Any], kwargs: Kwargs) -> None:
    """`backward`, which a custom function may call on what it has recomputed."""
    if not tracer.in_backward:
        raise CaptureError(f"{user_line()}: forward calls backward. Return the loss, and call backward on that")
    tracer.has_accumulated = True
    tracer.note(function, args, kwargs, has_effect=True, needs_autograd=True)


def gradient_of(tracer: Tracer, function: Any, args: Sequence[Any], _kwargs: Kwargs) -> Any:
    """`tensor.grad`."""
    (tensor,) = args
    if type(tensor) is not StandIn:
        return function(tensor)
    if not (tracer.has_accumulated and tensor.requires_grad):
        return tensor._gradient
    result = Result(_gradient_like(tensor._metadata, False))
    return tracer.note(function, args, results=(result,), needs_autograd=True)[0]


def _begin(tracer: Tracer, rule: str, likes: Sequence[Metadata]) -> list[Tensor]:
    results = tuple(Result(_gradient_like(like, False)) for like in likes)
    return tracer.note(Mark.BEGIN, [rule], results=results, has_effect=True, needs_autograd=True)  # type: ignore[no-any-return]


def _end(tracer: Tracer, gradients: Sequence[Tensor | None]) -> None:
    tracer.note(Mark.END, [gradients], has_effect=True)


def _gradient_like(like: Metadata, requires_grad: bool) -> Metadata:
    return like.contiguous().needing_grad(requires_grad)


def _registered(hook: Callable[..., Any], hooks: "OrderedDict[int, Any]") -> RemovableHandle:
    handle = RemovableHandle(hooks)
    hooks[handle.id] = hook
    return handle


def _refuse_removed(hooks: Sequence[Mapping[int, Any]], line: str) -> None:
    if not all(hooks):
        raise CaptureError(
            f"{line}: a hook that this line may run is removed before forward ends, and a compiled step runs hooks "
            "only after that. Leave it in place, or use a custom autograd function"
        )


def _no_hooks() -> CaptureError:
    return CaptureError(
        f"{user_line()}: this tensor has a backward hook, which a graph of forward alone cannot keep. "
        "snugfit.compile, which captures backward too, does keep it"
    )
