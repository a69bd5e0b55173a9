"""Runs the user's Python once and leaves no trace of it, in the model or in what other threads do meanwhile.

A snapshot finds what has changed, but not which thread changed it. So a profile function, which Python calls for this
thread alone, notes the code that runs here, the containers whose methods it calls, and its random draws. A change is
undone unless the code of another thread could have made it and this thread shows no sign of having done so.
"""

import contextlib
import functools
import pickle
import random
import re
import sys
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any

import numpy as np
import torch

from snugfit.capture.code_names import MUTATORS, Names, names_in
from snugfit.capture.saved_state import Change
from snugfit.capture.snapshot import Snapshot, generator_state, is_users, set_generator_state

_PYTHON_GENERATOR: Any = random.random.__self__  # type: ignore[attr-defined]
_NUMPY_GENERATOR: Any = np.random.random.__self__  # type: ignore[attr-defined]
_NumpyFunction: Any = type(np.random.random)
_NUMPY_DRAWS = {name for name in dir(np.random.RandomState) if not name.startswith(("_", "get_"))}
_TORCH_DRAWS = re.compile(
    "rand|dropout|bernoulli|normal|uniform|nomial|poisson|exponential|geometric|cauchy|standard_gamma|dirichlet|rrelu"
    "|attention|lstm|gru|rnn|seed|set_state"
)
_START_THREAD = threading.Thread.start.__code__
_MACHINERY = {*sys.stdlib_module_names, "snugfit", "torch"} - {"__main__"}  # what it names is not the user's state


@contextlib.contextmanager
def undone(*roots: object) -> Iterator["Rehearsal"]:
    """Afterwards the Python state that the roots reach, and the global generators, are as they were."""
    rehearsal = Rehearsal(roots)
    try:
        yield rehearsal
    finally:
        rehearsal.undo()


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """For work that touches nothing of the user's, which the profile function would slow threefold."""
    profile = sys.getprofile()
    is_paused = callable(profile)  # a profiler written in C could not be put back
    try:
        if is_paused:
            sys.setprofile(None)
        yield
    finally:
        if is_paused:
            sys.setprofile(profile)


class Rehearsal:
    def __init__(self, roots: Iterable[object]) -> None:
        self._run: _Run | None = _Run(roots)
        self._first_change: str | None = None

    def changed(self) -> str | None:
        """The name of something that this thread has changed so far. After the run, of something that it had."""
        if self._run is None:
            return self._first_change
        with self._run.paused():
            return next((label for label, _ in self._run.changes()), None)

    def undo(self) -> None:
        run, self._run = self._run, None
        if run is None:
            return
        run.stop()
        torch.clear_autocast_cache()  # it may hold stand-ins for the casts of real weights
        for label, undo in list(run.changes()):
            self._first_change = self._first_change or label
            undo()


class _Run:
    """Watches this thread from its creation until `stop`."""

    def __init__(self, roots: Iterable[object]) -> None:
        generators = _PYTHON_GENERATOR, _NUMPY_GENERATOR, torch.default_generator
        self._snapshot = Snapshot(*roots, ignored=generators, into_threaded=True)
        self._ours, self._theirs = _Writes(), _OtherThreads(self._snapshot)
        self._theirs.look()
        self._draws = _Draws()
        self._ran: dict[int, tuple[CodeType, bool, bool]] = {}  # by id: whether it is machinery, and draws from NumPy
        self._mutated: set[int] = set()  # the ids of containers
        self._appended: defaultdict[int, list[object]] = defaultdict(list)
        self._outer: Any = sys.getprofile()
        # A profiler written in C could not be put back. Without events, whatever is in doubt is left alone.
        self._profile: Any = self._on_event if self._outer is None or callable(self._outer) else None
        if self._profile is not None:
            sys.setprofile(self._profile)

    def stop(self) -> None:
        if self._profile is not None:
            sys.setprofile(self._outer)
        self._profile = None

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        is_ours = self._profile is not None and sys.getprofile() is self._profile
        if is_ours:
            sys.setprofile(None)
        try:
            yield
        finally:
            if is_ours:
                sys.setprofile(self._profile)

    def changes(self) -> Iterator[tuple[str, Callable[[], object]]]:
        """This thread's changes, each with a name and the way to undo it."""
        self._theirs.look()
        if self._theirs.writes.mentioned:
            for code, is_machinery, _ in self._ran.values():
                if not is_machinery:
                    self._ours.add(names_in(code, with_nested=False))
        for change in self._snapshot.changes():
            if undo := self._undo_for(change):
                yield change.label, undo
        yield from self._draws.changes(is_alone=not self._theirs.exist)

    def _undo_for(self, change: Change) -> Callable[[], object] | None:
        ours, theirs = self._ours, self._theirs.writes
        if not theirs.covers(change):
            return change.undo
        if change.key in ours.in_items or change.key in theirs.in_items:
            return change.undo if change.key in ours.in_items else None
        if change.kind == "items" and isinstance(change.owner, list | deque):
            # Both may have added to it, and another thread's items must be neither lost nor brought back.
            appended = self._appended.get(id(change.owner))
            return functools.partial(_take_back, change.owner, appended) if appended else None
        return change.undo if id(change.owner) in self._mutated or ours.covers(change) else None

    def _on_event(self, frame: FrameType, event: str, function: Any) -> None:
        """Runs around every call that this thread makes, so the common path is short."""
        if self._outer:
            self._outer(frame, event, function)
        draws = self._draws
        if draws.current:
            draws.end(event)
        if event == "c_call":
            owner = function.__self__
            if id(owner) in self._snapshot.containers:
                if function.__name__ in MUTATORS:
                    self._mutated.add(id(owner))
            else:
                draws.before_builtin(function, frame)
            return
        if event == "return":
            if (caller := frame.f_back) is None:
                return
            frame = caller
        elif event == "call":
            if frame.f_code is _START_THREAD:
                self._theirs.add_thread(frame.f_locals["self"])
        elif event == "c_return" and function.__name__ == "append" and id(function.__self__) in self._mutated:
            with contextlib.suppress(IndexError):  # another thread has taken it already
                self._appended[id(function.__self__)].append(function.__self__[-1])
        # From here to the next event, this frame's own code runs.
        known = self._ran.get(id(frame.f_code))
        if known is None:
            is_machinery = str(frame.f_globals.get("__name__")).partition(".")[0] in _MACHINERY
            known = frame.f_code, is_machinery, not is_machinery and _may_draw_from_numpy(frame)
            self._ran[id(frame.f_code)] = known
        if known[2]:
            draws.begin(draws.numpy)


def _take_back(items: Any, appended: list[object]) -> None:
    for item in appended:
        indices = [index for index, each in enumerate(list(items)) if each is item]
        if indices:
            del items[indices[-1]]


class _Writes:
    """What some code may change, as far as the names in it tell."""

    def __init__(self) -> None:
        self.mentioned: set[str] = set()
        self.stored: set[str] = set()
        self.in_items: set[str] = set()  # on a line that changes some container
        self.held: set[int] = set()  # the ids of the values of its local variables

    def add(self, names: Names) -> None:
        self.mentioned |= names.mentioned
        self.stored |= names.stored
        self.in_items |= names.near_item_stores

    def covers(self, change: Change) -> bool:
        if change.kind == "variable":
            return change.word in self.stored
        words = self.in_items if change.kind == "items" else self.mentioned
        return change.word in words or id(change.owner) in self.held


class _OtherThreads:
    """What the user's code on other threads may change: the code on their stacks, and the functions that it names."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.exist = False
        self.writes = _Writes()
        self._functions = snapshot.functions
        self._seen: set[CodeType] = set()

    def look(self) -> None:
        for thread in threading.enumerate():
            if thread.ident != threading.get_ident():
                self.add_thread(thread)
        stacks = sys._current_frames()
        del stacks[threading.get_ident()]
        frame: FrameType | None
        for frame in stacks.values():
            self.exist = True
            while frame:
                if is_users(frame):
                    is_function = frame.f_code.co_name != "<module>"
                    self._add_code(frame.f_code, frame.f_globals, list(frame.f_locals.values()) if is_function else [])
                frame = frame.f_back

    def add_thread(self, thread: threading.Thread) -> None:
        """Its function may not be on its stack yet, or may be gone by the next look."""
        self.exist = True
        target, arguments = vars(thread).get("_target") or thread.run, list(vars(thread).get("_args", ()))
        self.writes.held.update(id(each) for each in (getattr(target, "__self__", None), *arguments))
        self._add_function(target)

    def _add_function(self, function: object) -> None:
        function = function.func if isinstance(function, functools.partial) else function
        function = getattr(function, "__func__", function)
        if isinstance(function, FunctionType) and is_users(function) and function.__code__ not in self._seen:
            cells = []
            for cell in function.__closure__ or ():
                with contextlib.suppress(ValueError):  # it has no value yet
                    cells.append(cell.cell_contents)
            self._add_code(function.__code__, function.__globals__, cells)

    def _add_code(self, code: CodeType, scope: dict[str, Any], local_values: list[object]) -> None:
        self._seen.add(code)
        names = names_in(code)
        self.writes.add(names)
        self.writes.in_items |= names.near_mutators  # of this thread, such calls are known exactly
        self.writes.held.update(map(id, local_values))
        methods = [function for name in names.mentioned for function in self._functions.get(name, ())]
        for each in (*methods, *map(scope.get, names.globals), *local_values):
            if type(each) is FunctionType:
                self._add_function(each)


class _GlobalGenerator:
    """Its state is read around each of this thread's draws. Any other change is another thread's."""

    def __init__(self, label: str, read: Callable[[], Any], write: Callable[[Any], object]) -> None:
        self.label, self.read, self._write = label, read, write
        self.first = self._expected = read()
        self.we_drew = self._others_drew = False

    def note(self, before: Any, after: Any) -> None:
        if after != before:
            self.we_drew = True
            self._others_drew |= not self._is_expected(before)
            self._expect(after)

    def rewind(self, is_alone: bool) -> None:
        """Not after another thread's draws, which would then repeat."""
        if is_alone or (not self._others_drew and self._is_expected(self.read())):
            self._write(self.first)

    def _is_expected(self, state: Any) -> bool:
        return bool(state == self._expected)

    def _expect(self, state: Any) -> None:
        self._expected = state


class _PythonGenerator(_GlobalGenerator):
    """Most of this thread's draws can be repeated on a twin, which is both faster and exact."""

    def __init__(self) -> None:
        super().__init__("random's generator", random.getstate, random.setstate)
        self._twin = random.Random(0)
        self._expect(self.first)

    def repeat(self, name: str, caller: FrameType) -> bool:
        if name == "random":
            self._twin.random()
        elif name == "getrandbits" and caller.f_code.co_name == "_randbelow_with_getrandbits":
            self._twin.getrandbits(caller.f_locals["n"].bit_length())
        else:
            return False
        self.we_drew = True
        return True

    def _is_expected(self, state: Any) -> bool:
        return bool(state[1] == self._twin.getstate()[1])  # without the value that `gauss` keeps for its next call

    def _expect(self, state: Any) -> None:
        self._twin.setstate(state)


class _Draws:
    """A draw lasts from one profile event to the next."""

    def __init__(self) -> None:
        self.python = _PythonGenerator()
        self.numpy = _GlobalGenerator("numpy.random's generator", _numpy_state, _set_numpy_state)
        self.torch = _GlobalGenerator(
            "torch's generator",
            functools.partial(generator_state, torch.default_generator),
            functools.partial(set_generator_state, torch.default_generator),
        )
        self.current: tuple[_GlobalGenerator, Any] | None = None

    def before_builtin(self, function: Any, caller: FrameType) -> None:
        owner, name = function.__self__, function.__name__
        if owner is _PYTHON_GENERATOR:
            if not self.python.repeat(name, caller):
                self.begin(self.python)
        elif owner is _NUMPY_GENERATOR:
            self.begin(self.numpy)
        elif _may_draw_from_torch(name or getattr(caller.f_locals.get("self"), "__name__", "")):  # an op's has no name
            self.begin(self.torch)

    def begin(self, generator: _GlobalGenerator) -> None:
        self.current = generator, generator.read()

    def end(self, event: str) -> None:
        assert self.current
        (generator, before), self.current = self.current, None
        # An op that torch hands to Python, as it does for a stand-in, has drawn nothing yet.
        if generator is not self.torch or event != "call":
            generator.note(before, generator.read())

    def changes(self, is_alone: bool) -> Iterator[tuple[str, Callable[[], object]]]:
        for generator in (self.python, self.numpy, self.torch):
            if generator.read() != generator.first and (is_alone or generator.we_drew):
                yield generator.label, functools.partial(generator.rewind, is_alone)


@functools.lru_cache(maxsize=4096)
def _may_draw_from_torch(name: str) -> bool:
    return _TORCH_DRAWS.search(name) is not None


def _may_draw_from_numpy(frame: FrameType) -> bool:
    """NumPy's functions cause no profile events, so the code that calls them has to be known by its names."""
    code = frame.f_code
    functions: Iterator[Any] = (frame.f_globals.get(name) for name in code.co_names)
    if any(type(each) is _NumpyFunction and each.__self__ is _NUMPY_GENERATOR for each in functions):
        return True
    names = (*code.co_names, *code.co_varnames, *code.co_freevars)
    return not _NUMPY_DRAWS.isdisjoint(names) and any("rand" in name or "rng" in name for name in names)


def _numpy_state() -> bytes:
    return pickle.dumps(np.random.get_state(legacy=False))


def _set_numpy_state(state: bytes) -> None:
    np.random.set_state(pickle.loads(state))
