"""Gives the mock values. An op's real kernel checks and allocates, and the CPU then fills its results."""

import contextlib
import threading
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from tests.mockgpu.host import next_seed, on_host
from tests.mockgpu.substitutes import SUBSTITUTES

aten = torch.ops.aten

HALVES = (torch.float16, torch.bfloat16)  # computed in float32, as a GPU does
# Ops by the starts of their names: those that have no values, or that nothing on the CPU can stand for.
LEFT_ALONE = (
    *("empty", "resize", "set_", "is_set_to", "record_stream", "_pin", "is_pinned"),
    *("_local_scalar", "_fused_sdp_choice", "_efficientzero", "_cudnn"),
)
# Their real kernels would size their results by values that they never computed.
SIZED_BY_VALUES = (
    "nonzero",
    "masked_select",
    "unique",
    "_unique",
    "bincount",
    "repeat_interleave",
    "equal",
    "_ctc_loss",
)
# They have no CUDA kernel of their own, but reach the device without calling another op that has.
COMPOSITE = ("copy_", "convolution", "convolution_backward")
CHANGE_STATISTICS = ("native_batch_norm", "cudnn_batch_norm")  # though their schemas do not say so


_library = torch.library.Library("aten", "IMPL")
_thread = threading.local()


def install():
    with warnings.catch_warnings(action="ignore"):  # of overriding a kernel
        for qualified in torch._C._dispatch_get_all_op_names():
            namespace, _, name = qualified.partition("::")
            has_kernel = name in COMPOSITE or torch._C._dispatch_has_kernel_for_dispatch_key(qualified, "CUDA")
            if namespace == "aten" and has_kernel and not name.startswith(LEFT_ALONE):
                stem, _, overload = name.partition(".")
                op = getattr(getattr(aten, stem), overload or "default")
                if not op.is_view and torch.Tag.inplace_view not in op.tags:
                    _library.impl(op, Kernel(op, name), "CUDA", with_keyset=True, allow_override=True)


class Kernel:
    def __init__(self, op, name):
        self.op, self.name, self.schema = op, name, op._schema
        self.real = torch.library.get_kernel(op, "CUDA")
        self.defaults = {each.name: each.default_value for each in self.schema.arguments}
        self.written = [each.name for each in self.schema.arguments if each.alias_info and each.alias_info.is_write]
        if name in CHANGE_STATISTICS:
            self.written += ["running_mean", "running_var"]

    def __call__(self, keys, *args, **kwargs):
        if getattr(_thread, "is_in_kernel", False):  # the outer op's values are all that matter
            return self.launch(keys, args, kwargs)
        with _in_kernel():
            given = self.defaults | dict(zip(self.defaults, args, strict=False)) | kwargs
            for_cpu = {name: self.for_cpu(name, value) for name, value in given.items()}
            with self.seeded(given):
                values = self.compute(for_cpu, len(args), kwargs)
            if not self.can_launch(given):
                return tree_map_only(torch.Tensor, lambda each: each.contiguous().cuda(), values)
            results = self.launch(keys, args, kwargs)
            for name in self.written:
                _fill(given[name], for_cpu[name])
            if callable(values):
                values({each.name: result for each, result in zip(self.schema.returns, results, strict=True)})
            elif not any(each.alias_info for each in self.schema.returns):
                _fill(results, values)
            return results

    def launch(self, keys, args, kwargs):
        """A number that torch had wrapped as a tensor arrives here bare, and the real kernel needs it wrapped."""

        def wrapped(formal, value):
            if not (isinstance(value, bool | int | float) and isinstance(formal.type, torch.TensorType)):
                return value
            dtype = torch.result_type(next(filter(torch.is_tensor, args)), value)
            return torch.full((), value, dtype=torch.float64, device="cpu").to(dtype)

        return self.real.call_boxed(keys, *map(wrapped, self.schema.arguments, args), **kwargs)

    def compute(self, given, positional, keywords):
        if self.name in SUBSTITUTES:
            return SUBSTITUTES[self.name](given)
        return self.op(*list(given.values())[:positional], **{name: given[name] for name in keywords})

    def for_cpu(self, name, argument):
        def converted(value):
            match value:
                case torch.Tensor():  # one that is written is copied, since the real kernel may write to it too
                    return on_host(value).to(converted(value.dtype), copy=name in self.written)
                case torch.dtype():
                    return torch.float32 if value in HALVES else value
                case torch.device():
                    return torch.device("cpu")
                case torch.Generator():
                    return None
            return value

        return False if name == "half_to_float" else tree_map(converted, argument)

    @contextlib.contextmanager
    def seeded(self, given):
        is_random = torch.Tag.nondeterministic_seeded in self.op.tags
        with torch.random.fork_rng(devices=[]) if is_random else contextlib.nullcontext():
            if is_random:
                torch.default_generator.manual_seed(next_seed(given.get("generator")))
            yield

    def can_launch(self, given):
        if self.op is aten.index.Tensor:
            return all(each is None or each.dtype != torch.bool for each in given["indices"])
        # That `pow` passes its base on as a wrapped number on the GPU, which torch cannot hand to Python.
        return self.op is not aten.pow.Scalar and not self.name.startswith(SIZED_BY_VALUES)


@contextlib.contextmanager
def _in_kernel():
    _thread.is_in_kernel = True
    try:
        with torch._C.DisableTorchFunction(), torch._C._DisableAutocast(), torch.no_grad():
            yield
    finally:
        _thread.is_in_kernel = False


def _fill(places, values):
    # cuDNN's kernels return some scratch memory last, for which there are no values.
    for place, value in zip(tree_leaves(places), tree_leaves(values), strict=False):
        if torch.is_tensor(place) and value is not None and place.numel():
            on_host(place).copy_(value.reshape(place.shape))
