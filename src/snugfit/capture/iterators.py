"""Where the built-in iterators stand, and copies of those that cannot be rewound."""

import ast
import contextlib
import copy
import itertools
import operator
import types
import warnings
from typing import Any

from snugfit.capture.saved_state import VALUES

SEQUENCE_ITERATORS = {type(each) for each in (iter([]), iter(()), iter(""), iter(b""), reversed([]), iter(range(0)))}


def position_of(iterator: Any) -> tuple[Any, ...]:
    """Comparable with an earlier one. For an iterator over a sequence it ends with the index, if there is one."""
    if isinstance(iterator, types.GeneratorType):
        frame = iterator.gi_frame
        values = list(frame.f_locals.values()) if frame else []
        return frame and frame.f_lasti, *(repr(each) if type(each) in VALUES else id(each) for each in values)
    if isinstance(iterator, itertools.count):
        return (repr(iterator),)
    if isinstance(iterator, itertools.cycle):
        source, saved, _ = _parts_of_cycle(iterator)
        return len(saved), operator.length_hint(source)
    return operator.length_hint(iterator), *iterator.__reduce__()[2:]


def twin_of(iterator: Any) -> Any:
    """An iterator at the same position, to take the place of one that cannot be rewound. None if there is none."""
    if isinstance(iterator, itertools.count):
        with contextlib.suppress(ValueError):
            return itertools.count(*ast.literal_eval(f"[{repr(iterator).removeprefix('count(')[:-1]}]"))
        return None
    if not isinstance(iterator, itertools.cycle):
        return copy.copy(iterator)
    source, saved, is_complete = _parts_of_cycle(iterator)
    if type(source) not in SEQUENCE_ITERATORS:
        return None
    twin: Any = itertools.cycle(copy.copy(source))
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        twin.__setstate__((list(saved), is_complete))
    return twin


def _parts_of_cycle(cycle: Any) -> tuple[Any, list[Any], bool]:
    """Raises from Python 3.14 on, where a cycle hides its position."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        _, (source,), (saved, is_complete) = cycle.__reduce__()
    return source, saved, is_complete
