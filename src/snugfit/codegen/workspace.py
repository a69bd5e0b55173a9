"""What a step really allocates beside its results, found by running or compiling its kernel."""

import bisect
import contextlib
import functools
import math
from collections.abc import Iterable, Iterator

import torch
from torch import fx

from snugfit import _torch
from snugfit.codegen.inductor import segment
from snugfit.codegen.kernel import Kernel
from snugfit.cost import meter
from snugfit.cost.kernels import Costs
from snugfit.ir.nodes import arguments, family, has_effect, is_random, spec
from snugfit.ir.schedule import Step
from snugfit.ir.sizes import Sizes, evaluate, names_in
from snugfit.ir.spec import Spec
from snugfit.lazy import is_lazy
from snugfit.ops.traits import CONVOLUTIONS, NEEDS_PROBABILITIES, REJECTS_VALUES
from snugfit.progress import Say
from snugfit.spaces.home import is_offloaded

# Results of earlier runs, which hold for the same kernel and sizes.
_measured: dict[tuple[Kernel, tuple[int, ...]], int | None] = {}

_SMALL_IMAGE = 20480  # elements in the first four dims, from ATen's `use_mkldnn`


class Workspaces:
    def __init__(self, device: torch.device, weights: Iterable[torch.Tensor], room: int, say: Say) -> None:
        """`weights` lend their memory to the trial runs, and no trial takes more than `room` bytes."""
        self._device, self._room, self._say = device, room, say
        self._buffers: dict[tuple[Kernel, Costs], list[int] | None] = {}
        self._lenders = {
            (w.nbytes, w.dtype, w.device): w
            for w in map(_torch.local_shard, weights)
            if w.is_contiguous() and not (is_lazy(w) or is_offloaded(w))
        }
        self._kernel = functools.cache(lambda step: Kernel.of(step, device))

    def quick(self, step: Step, costs: Costs) -> int:
        """Runs each distinct ATen kernel once. The rest are guessed."""
        op = step.ops[0]
        can_run = isinstance(op.target, _torch.OpOverload) and family(op) not in REJECTS_VALUES
        if step.fused or not can_run or sum(map(costs.bytes, step.reads + step.writes)) > self._room:
            return costs.workspace(step)
        kernel = self._kernel(step)
        rise, *others = (self._rise(step, kernel, sizes) for sizes in (costs.sizes, *_costlier_sizes(op, costs.sizes)))
        if rise is None:
            return costs.workspace(step)
        results = 0 if step.in_place else sum(output.nbytes(costs.sizes) for output in kernel.outputs)
        return costs.device.allocated(max(rise, results, *filter(None, others)) - results)

    def exact(self, step: Step, costs: Costs) -> int:
        """Also compiles each distinct segment."""
        if not step.fused:
            return self.quick(step, costs)
        key = self._kernel(step), costs
        if key not in self._buffers:
            self._say(f"compiling kernel {len(self._buffers) + 1}")
            self._buffers[key] = segment(key[0], torch.get_num_threads()).allocations(costs.sizes)
        buffers = self._buffers[key]
        if buffers is None:
            return costs.unfused_workspace(step)
        return max(sum(map(costs.device.allocated, buffers)) - sum(map(costs.bytes, step.writes)), 0)

    def finish(self) -> None:
        """Wait for the kernels that are being compiled, so that a failure comes before the model is changed."""
        for number, (kernel, costs) in enumerate(self._buffers):
            self._say(f"waiting for the compiler: kernel {number + 1} of {len(self._buffers)}")
            segment(kernel, torch.get_num_threads()).finish(costs.sizes)

    def _rise(self, step: Step, kernel: Kernel, sizes: Sizes) -> int | None:
        key = kernel, tuple(sizes[name] for name in kernel.symbols)
        if key not in _measured:
            _measured[key] = self._trial(step, kernel, sizes)
        return _measured[key]

    def _trial(self, step: Step, kernel: Kernel, sizes: Sizes) -> int | None:
        """How far memory rises in one run on made-up values, or None if the kernel rejects those or the sizes."""
        op = step.ops[0]
        may_write = step.in_place or has_effect(op)
        any_values = not is_random(op) and family(op) not in NEEDS_PROBABILITIES
        forked = [self._device] if self._device.type == "cuda" else []
        with (
            torch.no_grad(),
            _torch.autocast_off(),
            torch.random.fork_rng(forked, enabled=is_random(op)),
            contextlib.suppress(RuntimeError, IndexError, ValueError, ZeroDivisionError),
        ):
            inputs = [
                self._made_up(tensor, sizes, any_values and (not may_write or index > 0))
                for index, tensor in enumerate(kernel.inputs)
            ]
            run = functools.partial(kernel.function(), *inputs, *(sizes[name] for name in kernel.symbols))
            if self._device.type == "cuda":  # a first run may set up cuBLAS's workspace, or time cuDNN's algorithms
                run()
            return meter.rise(run)
        return None

    def _made_up(self, tensor: Spec, sizes: Sizes, may_borrow: bool) -> torch.Tensor:
        """Zero is a valid index, and one a valid probability and divisor."""
        nbytes, is_float = tensor.nbytes(sizes), tensor.dtype.is_floating_point
        memory = self._lenders.get((nbytes, tensor.dtype, tensor.device)) if may_borrow and is_float else None
        if memory is None:
            memory = torch.full([nbytes // tensor.dtype.itemsize], is_float, dtype=tensor.dtype, device=tensor.device)
        return memory.detach().as_strided(*tensor.geometry(sizes))


def _costlier_sizes(op: fx.Node, bounds: Sizes) -> Iterator[Sizes]:
    """Smaller sizes at which a kernel can need more memory than at the upper bounds.

    On a CPU, ATen takes a convolution of one small image, or a 1x1 one of under 16, away from oneDNN and unfolds it.
    """
    if family(op) not in CONVOLUTIONS:
        return
    image = spec(arguments(op)["input"])
    if image.device.type != "cpu":
        return
    rows, sides = names_in(image.shape[0]), names_in(*image.shape[1:])
    yield {**bounds, **{name: min(bounds[name], 15) for name in rows}}

    def one_image(side: int) -> Sizes:
        return {**bounds, **dict.fromkeys(rows, 1), **{name: min(bounds[name], side) for name in sides}}

    def elements(side: int) -> int:
        try:
            return math.prod(evaluate(size, one_image(side)) for size in image.shape[:4])
        except ZeroDivisionError:  # the side is shorter than a window that it is cut into
            return 0

    longest = max((bounds[name] for name in sides), default=1)
    if side := bisect.bisect_right(range(1, longest + 1), _SMALL_IMAGE, key=elements):
        yield one_image(side)
