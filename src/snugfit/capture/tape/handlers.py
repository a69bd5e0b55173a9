"""Which torch calls are not simply noted, and what becomes of them."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from snugfit import _torch
from snugfit._torch.tape import ASSERT, ASSERT_ASYNC, MAKE_DUAL, SET_GRAD_ENABLED
from snugfit.capture.tape import assertions, backward, values
from snugfit.capture.tape.origins import foreign_kernel, user_line
from snugfit.capture.tape.signatures import SILENT_NAMESPACES, Call, Inference, Result, Signature
from snugfit.capture.tape.stand_in import StandIn
from snugfit.capture.tape.tracer import Handler, Tracer
from snugfit.errors import CaptureError

Kwargs = Mapping[str, Any]

FAILED_WITHOUT_VALUES = "failed_without_values"  # marks an error that fake tensors raised


def resolve(with_backward: bool, call: Call, inference: Inference) -> Signature | Handler:
    """For a call unlike any before."""
    args, _ = call.bound(call.operands)
    if torch.Generator in call.tokens:
        return values.computed
    if call.function in (Tensor.__getitem__, Tensor.__setitem__):
        if any(map(values.is_positions, args[1] if isinstance(args[1], tuple) else args[1:2])):
            return values.with_index_tensors
    elif str(call.function).startswith(SILENT_NAMESPACES):
        return values.directly
    try:
        signature = inference.signature(call)
    except _torch.DataDependentOutputException:
        return values.with_numbers
    except _torch.DynamicOutputShapeException:
        return values.with_counts
    except _torch.UnsupportedOperatorException:
        return values.computed
    except (RuntimeError, ValueError) as error:
        if "Cannot view" in str(error):  # fake tensors raise a ValueError, and real ones a RuntimeError
            raise _marked(RuntimeError(*error.args)) from None
        if isinstance(error, RuntimeError):
            _marked(error)
        raise
    is_op = isinstance(call.function, _torch.OpOverload | _torch.OpOverloadPacket)
    if with_backward and is_op and signature.has_python_backward:
        return backward.through_the_dispatcher
    return values.directly if signature.is_question and not call.operands else signature


def _marked(error: RuntimeError) -> RuntimeError:
    setattr(error, FAILED_WITHOUT_VALUES, True)
    return error


def _as_it_is(_tracer: Tracer, function: Any, args: Sequence[Any], kwargs: Kwargs) -> Any:
    return function(*args, **kwargs)


def _of_the_object(tracer: Tracer, function: Any, args: Sequence[Any], kwargs: Kwargs) -> Any:
    """A question about the tensor itself, which a real one answers best."""
    return tracer.call(function, args, kwargs) if type(args[0]) is StandIn else function(*args, **kwargs)


def _memory(tracer: Tracer, function: Any, args: Sequence[Any], kwargs: Kwargs) -> Any:
    if values.is_up_to_date(tracer, args[0]):
        return values.directly(tracer, function, args, kwargs)
    raise CaptureError(
        f"{user_line()}: {foreign_kernel()} reads a tensor's memory directly, where capture cannot follow. "
        "Wrap it in torch.library.custom_op or triton_op, and it runs as one node"
    )


def _requires_grad(tracer: Tracer, function: Any, args: Sequence[Any], kwargs: Kwargs) -> Any:
    """A weight may be frozen for a part of forward, as a discriminator is."""
    tensor, wanted = args[0], next(iter([*args[1:], *kwargs.values()]), True)
    ref, like = tracer.look_up(tensor)
    if type(tensor) is not StandIn:
        function(*args, **kwargs)
    elif wanted and not like.requires_grad:
        tensor._was_made_a_leaf = True
    if wanted != like.requires_grad:
        result = Result(like.needing_grad(wanted), 0, is_operand=True)
        tracer.note(Tensor.requires_grad_, [tensor, bool(wanted)], results=(result,), has_effect=ref < 0)
    return tensor if function is Tensor.requires_grad_ else None


def _assign_data(tracer: Tracer, function: Any, args: Sequence[Any], _kwargs: Kwargs) -> None:
    old, new = (tracer.look_up(tensor)[1] for tensor in args)
    if not tracer.log.world.has_backward or (old.shape, old.dtype) != (new.shape, new.dtype):
        raise CaptureError(
            f"{user_line()}: this assignment to .data cannot be reproduced. Only compile can, and only for a value "
            "of the same shape and dtype"
        )
    tracer.note(function, args, reads=(0, 1), writes=((0, old),))


def _grad_fn(_tracer: Tracer, function: Any, args: Sequence[Any], _kwargs: Kwargs) -> Any:
    (tensor,) = args
    if type(tensor) is not StandIn:
        return function(tensor)
    return None if tensor.is_a_leaf else tensor._node or backward.Node()


def _is_leaf(_tracer: Tracer, function: Any, args: Sequence[Any], _kwargs: Kwargs) -> Any:
    (tensor,) = args
    return tensor.is_a_leaf if type(tensor) is StandIn else function(tensor)


def _set_grad(_tracer: Tracer, function: Any, args: Sequence[Any], _kwargs: Kwargs) -> None:
    tensor, gradient = args
    if type(tensor) is StandIn:
        tensor._gradient = gradient
    elif type(gradient) is StandIn:
        raise CaptureError(f"{user_line()}: a compiled step cannot assign to a weight's .grad. Return the gradient")
    else:
        function(*args)


def _deep_copy(tracer: Tracer, _function: Any, args: Sequence[Any], _kwargs: Kwargs) -> Any:
    copy = tracer.call(Tensor.clone, [tracer.call(Tensor.detach, args[:1])])
    return _requires_grad(tracer, Tensor.requires_grad_, [copy, args[0].requires_grad], {})


def _refuse_dual(_tracer: Tracer, _function: Any, _args: Sequence[Any], _kwargs: Kwargs) -> None:
    raise CaptureError(f"{user_line()}: a compiled step cannot follow dual tensors. Use torch.func.jvp")


def _pinned(tracer: Tracer, _function: Any, args: Sequence[Any], _kwargs: Kwargs) -> Any:
    """Fake tensors cannot be pinned. A plain copy has the same values, and only moves more slowly."""
    return tracer.call(Tensor.clone, args[:1])


def _methods(names: str) -> list[Any]:
    return [getattr(Tensor, name) for name in names.split()]


def _getters(names: str) -> list[Any]:
    return [attribute.__get__ for attribute in _methods(names)]


_GROUPS: list[tuple[Handler, list[Any]]] = [
    (_as_it_is, [*_getters("shape dtype device ndim requires_grad is_cuda is_cpu"), SET_GRAD_ENABLED]),
    (_of_the_object, _methods("size dim numel __len__") + _getters("_version _base retains_grad")),
    (_memory, _methods("data_ptr untyped_storage storage __dlpack__ __reduce_ex__")),
    (_requires_grad, [Tensor.requires_grad_, Tensor.requires_grad.__set__]),  # type: ignore[attr-defined]
    (_assign_data, [Tensor.data.__set__]),  # type: ignore[attr-defined]
    (_grad_fn, _getters("grad_fn")),
    (_is_leaf, _getters("is_leaf")),
    (_set_grad, [Tensor.grad.__set__]),  # type: ignore[union-attr]
    (_refuse_dual, [MAKE_DUAL]),
    (_pinned, [Tensor.pin_memory]),
    (_deep_copy, [Tensor.__deepcopy__]),
    (values.read, _methods("tolist __int__ __float__ __complex__ __index__ __contains__")),
    (values.read, [*_methods("equal allclose is_nonzero"), torch.equal, torch.allclose, torch.is_nonzero]),
    (values.as_an_array, _methods("numpy __array__")),
    (values.shown, _methods("__repr__ __format__")),
    (values.directly, [Tensor.is_pinned]),
    (values.from_the_host, [torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor]),
    (assertions.truth, _methods("__bool__ item")),
    (assertions.asserted, [ASSERT, ASSERT_ASYNC]),
    (backward.register_hook, [Tensor.register_hook]),
    (backward.register_on_a_leaf, [Tensor.register_post_accumulate_grad_hook]),
    (backward.retain_grad, [Tensor.retain_grad]),
    (backward.grad, [torch.autograd.grad]),
    (backward.accumulate, [torch.autograd.backward, Tensor.backward]),
    (backward.gradient_of, _getters("grad")),
]
HANDLERS: dict[Any, Handler] = {function: handler for handler, functions in _GROUPS for function in functions}
