"""Finds what a model did in Python, beside its graph, which a compiled step would silently stop doing."""

import contextlib
import gc
import random
import weakref
from collections.abc import Hashable, Iterator, Sequence

import numpy as np
import torch
from torch import fx

from snugfit import _torch
from snugfit.capture.state import ModelState, Place
from snugfit.errors import CaptureError

# Torch's seed while a model is captured. No program would choose it, so any seeding by the model shows.
CAPTURE_SEED = 0x5EED_0F_CA97_0BE


def generator_states() -> dict[Place, Hashable]:
    with _torch.modes_off():
        torch_state = torch.get_rng_state().numpy().tobytes()
    _, keys, position, *_ = np.random.get_state()
    return {
        ("random", "getstate()"): random.getstate(),
        ("numpy.random", "get_state()"): (np.asarray(keys).tobytes(), position),
        ("torch", "get_rng_state()"): torch_state,
    }


@contextlib.contextmanager
def undone(state: ModelState) -> Iterator[None]:
    """Afterwards the model and every random generator are as they were."""
    with _torch.modes_off():
        python_random, numpy_random, torch_random = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        torch.default_generator.manual_seed(CAPTURE_SEED)
        yield
    finally:
        torch.clear_autocast_cache()
        state.restore()
        random.setstate(python_random)
        np.random.set_state(numpy_random)
        with _torch.modes_off():
            torch.set_rng_state(torch_random)


def watch_results(graph: fx.Graph) -> list[tuple[weakref.ref[torch.Tensor], str]]:
    """Each fake result of a recording, weakly, with its line."""
    nodes = (node for node in graph.nodes if node.op == "call_function" and isinstance(node.meta["val"], torch.Tensor))
    return [(weakref.ref(node.meta["val"]), node.meta["source"]) for node in nodes]


def refuse_kept_results(watched: Sequence[tuple[weakref.ref[torch.Tensor], str]]) -> None:
    """Once capture has let go of them, a result that lives on was stored by the model, as by a hook that logs it."""
    if any(result() is not None for result, _ in watched):
        gc.collect()
    alive = tuple(tensor for result, _ in watched if (tensor := result()) is not None)
    for holder in gc.get_referrers(*alive) if alive else ():
        is_autograds = isinstance(holder, torch.Tensor | torch.autograd.function.FunctionCtx)
        if isinstance(holder, list | dict | set) or (hasattr(holder, "__dict__") and not is_autograds):
            held = set(map(id, gc.get_referents(holder)))
            source = next(source for result, source in watched if id(result()) in held and result() is not None)
            raise CaptureError(
                f"{source}: the tensor made here is stored outside the step, as by a hook or a cache, and a compiled "
                "step would never store it again. Have forward= collect it and return it"
            )
