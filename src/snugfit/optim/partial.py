"""One step of an optimizer as several calls of its `step`, each of which is shown only some of the weights.

For some rows of a weight it is shown a parameter that is a view of those, with views of the same rows of its state.
Whether that gives the same result as one call is for `cost.optimizer.divisibility` to say.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from snugfit._torch import local_shard
from snugfit._torch.optim import step_without_hooks

# Not all derive from torch's class. Schedule-free's wrapper, for one, only has its `step` and `param_groups`.
Optimizer: TypeAlias = Any
State: TypeAlias = dict[str, Any]


def weights_in(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    return [weight for optimizer in optimizers for group in optimizer.param_groups for weight in group["params"]]


def is_from_torch(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.optim.")


class InPlace:
    """How a step gets at weights and their state: here, where they are. Rows are those of this rank's shard."""

    def whole(self, optimizer: Optimizer, weights: Sequence[Tensor]) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def take(self, tensor: Tensor, rows: slice) -> Tensor:
        return local_shard(tensor).detach()[rows]

    def put(self, tensor: Tensor, rows: slice, piece: Tensor) -> None:
        if not piece.is_set_to(own := local_shard(tensor).detach()[rows]):
            own.copy_(piece.detach())

    def copy(self, counter: Tensor) -> Tensor:
        """For a piece to advance by itself."""
        return local_shard(counter).clone()

    def counter(self, advanced: Tensor, weight: Tensor, group: Mapping[str, Any]) -> Tensor:
        """For the weight's state, from a piece's."""
        return advanced

    def new_state(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        return torch.empty_like(weight, dtype=dtype)


class PartialStep:
    """Give it each weight at most once, whole or in rows from the first to the last, and then call `finish`."""

    def __init__(
        self,
        optimizer: Optimizer,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        access: InPlace | None = None,
    ) -> None:
        """The arguments are for its `step`."""
        self._optimizer, self._args, self._kwargs = optimizer, args, kwargs or {}
        self._access = access or InPlace()
        self._groups: list[dict[str, Any]] = optimizer.param_groups
        self._left = {id(each): (at, each) for at, group in enumerate(self._groups) for each in group["params"]}
        # Some count their steps in themselves or in a group, and each call must start from the same count.
        holders: list[Any] = [] if is_from_torch(optimizer) else [vars(optimizer), *self._groups]
        self._counts = [(holder, _numbers_in(holder)) for holder in holders]
        self._advanced: list[dict[str, float]] = [{} for _ in holders]  # by any call, as one may pass a group over
        self._has_stepped = False
        self._new_states: dict[int, State] = {}  # of the weights of which some rows have been updated

    def update(self, gradients: Iterable[tuple[Tensor, Tensor]]) -> None:
        """For those of the weights that are the optimizer's. Each comes with its gradient."""
        own = [(self._left.pop(id(weight))[0], weight, each) for weight, each in gradients if id(weight) in self._left]
        if own:
            with self._access.whole(self._optimizer, [weight for _, weight, _ in own]):
                self._step(own)

    def update_rows(self, weight: Tensor, gradient: Tensor, start: int, access: InPlace | None = None) -> None:
        """On a mesh the rows are those of this rank's shard."""
        if id(weight) not in self._left:
            return
        states, access, rows = self._optimizer.state, access or self._access, slice(start, start + len(gradient))
        piece = nn.Parameter(access.take(weight, rows))
        given = {key: _rows_of(value, weight, rows, access) for key, value in states.get(weight, {}).items()}
        if given:
            states[piece] = dict(given)
        try:
            self._step([(self._left[id(weight)][0], piece, gradient)])
        finally:
            left = states.pop(piece, None)
        access.put(weight, rows, piece)  # the optimizer may have assigned to `.data`
        new = self._new_states.setdefault(id(weight), {})
        for key, value in (left or {}).items():
            if not (isinstance(value, Tensor) and value.shape == piece.shape):
                is_counter = isinstance(value, Tensor)
                new[key] = (
                    access.counter(value, weight, self._groups[self._left[id(weight)][0]]) if is_counter else value
                )
                continue
            if isinstance(given.get(key), Tensor):
                new[key] = states[weight][key]
            elif key not in new:
                new[key] = access.new_state(weight, value.dtype)
            access.put(new[key], rows, value)
        if rows.stop == len(local_shard(weight)):
            del self._left[id(weight)]
            if left is not None:
                states.setdefault(weight, {}).update(self._new_states.pop(id(weight)))

    def finish(self) -> None:
        """The weights that had no gradient are still the optimizer's to look at, and torch's own would skip them."""
        if not self._has_stepped or (self._left and not is_from_torch(self._optimizer)):
            self._step([(at, weight, None) for at, weight in self._left.values()])
        for (holder, _), advanced in zip(self._counts, self._advanced, strict=True):
            holder.update(advanced)

    def _step(self, members: Sequence[tuple[int, Tensor, Tensor | None]]) -> None:
        """Each weight comes with the number of its group, and with its gradient."""
        for holder, numbers in self._counts if self._has_stepped else ():
            for key in _numbers_in(holder).keys() - numbers.keys():
                del holder[key]
            holder.update(numbers)
        self._has_stepped = True
        usual, shown = [group["params"] for group in self._groups], defaultdict[int, list[Tensor]](list)
        try:
            for at, weight, gradient in members:
                weight.grad = gradient
                shown[at].append(weight)
            for at, group in enumerate(self._groups):
                group["params"] = shown[at]
            step_without_hooks(self._optimizer, self._args, self._kwargs)
        finally:
            for group, weights in zip(self._groups, usual, strict=True):
                group["params"] = weights
            for _, weight, _ in members:
                weight.grad = None
        for (holder, numbers), advanced in zip(self._counts, self._advanced, strict=True):
            advanced |= {key: value for key, value in _numbers_in(holder).items() if numbers.get(key) != value}


def _numbers_in(holder: Mapping[str, Any]) -> dict[str, float]:
    return {key: value for key, value in holder.items() if type(value) in (int, float)}


def _rows_of(value: Any, weight: Tensor, rows: slice, access: InPlace) -> Any:
    """A tensor of another shape is such as a count of steps."""
    if not isinstance(value, Tensor):
        return value
    return access.take(value, rows) if value.shape == weight.shape else access.copy(value)
