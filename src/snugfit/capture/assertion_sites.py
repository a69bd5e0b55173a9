"""Recognises code that asks for a tensor's truth only to assert it, so that the answer can be checked later.

    if not (x >= 0).all():
        raise ValueError("negative")

The bytecode is run on symbols, once for each answer. Here every path for False ends in a raise and a path for True does
not, so the caller may answer True at once, and raise the ValueError later if that turns out to be wrong.
"""

import bisect
import dis
import functools
import inspect
import itertools
import linecache
from dataclasses import dataclass, field
from types import CodeType, FrameType, FunctionType
from typing import Any, Literal, NamedTuple

# Torch's functions that raise unless their condition holds. With None, the error comes as the first argument.
_CHECKS = {
    "_assert": AssertionError,
    "_check": RuntimeError,
    "_check_index": IndexError,
    "_check_not_implemented": NotImplementedError,
    "_check_type": TypeError,
    "_check_value": ValueError,
    "_check_with": None,
}
_NO_OPS = {"NOP", "RESUME", "PRECALL", "KW_NAMES", "EXTENDED_ARG", "NOT_TAKEN", "COPY_FREE_VARS"}
_JUMPS = {"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"}
_EXITS = {"RETURN_VALUE", "RETURN_CONST", "RERAISE", "RAISE_VARARGS"}
_VARIABLES = ("_FAST", "_DEREF", "_NAME", "_GLOBAL")
_PYTEST_TEMPORARY = "@py"


@dataclass(frozen=True)
class Expectation:
    truth: bool  # the answer that does not raise
    error: type[BaseException]
    message: str


def expected_truth(frame: FrameType) -> Expectation | None:
    """For a frame that is calling a boolean tensor's `__bool__` or `item`. None unless that is only an assertion."""
    site = _site(frame.f_code, frame.f_lasti)
    if site is None:
        return None
    truth, failure, compared = site
    if failure.check and getattr(_resolve(failure.check, frame), "__module__", None) != "torch":
        return None
    if any(each.kind == "container" or isinstance(_resolve(each, frame), list | tuple | dict) for each in compared):
        return None  # what is asked for is a comparison of two items
    error = _resolve(failure.error, frame)
    if isinstance(error, BaseException):
        error = type(error)
    if not (isinstance(error, type) and issubclass(error, BaseException)):
        error = RuntimeError
    file, line = frame.f_code.co_filename, frame.f_lineno
    message = _text(_resolve(failure.message, frame)) or linecache.getline(file, line, frame.f_globals).strip()
    return Expectation(truth, error, message or f"{file}:{line}")


@dataclass(frozen=True, eq=False)
class _Symbol:
    kind: Literal["unknown", "null", "constant", "variable", "attribute", "call", "not", "container"] = "unknown"
    value: Any = None  # a constant, or a name
    operands: tuple["_Symbol", ...] = ()


class _Failure(NamedTuple):
    error: _Symbol
    message: _Symbol
    check: _Symbol | None = None  # the function that raises, if there is no raise in this code


class _Site(NamedTuple):
    truth: bool
    failure: _Failure
    compared: list[_Symbol]


class _StoredError(Exception):
    """The answer goes into a variable, so it may be used for anything."""


class _Code:
    def __init__(self, code: CodeType) -> None:
        bytecode = dis.Bytecode(code)
        self.instructions = [each for each in bytecode if each.opname not in _NO_OPS]
        self._offsets = [each.offset for each in self.instructions]
        self._all_offsets = [each.offset for each in bytecode]
        self._handlers = bytecode.exception_entries  # type: ignore[attr-defined]

    def index(self, offset: int) -> int:
        """The offset may be in an instruction's inline cache, or at a PRECALL that does the work of the next CALL."""
        start = self._all_offsets[bisect.bisect_right(self._all_offsets, offset) - 1]
        return bisect.bisect_left(self._offsets, start)

    def leading_to(self, index: int) -> list[dis.Instruction]:
        """The instructions that are sure to have run just before this one."""
        entries = {self.index(each.argval) for each in self.instructions if each.opcode in dis.hasjrel}
        entries |= {0, *(self.index(handler.target) for handler in self._handlers)}
        return self.instructions[max(entry for entry in entries if entry <= index) : index]

    def may_catch(self, instruction: dis.Instruction) -> bool:
        """Whether an `except` is around it. Other handlers, as of `with` and `finally`, end by raising again."""
        handler = next((each for each in self._handlers if each.start <= instruction.offset < each.end), None)
        if handler is None:
            return False
        body = self.instructions[self.index(handler.target) :]
        end = next(index for index, each in enumerate(body) if each.opname == "RERAISE")
        first, second, *rest = [*(each.opname for each in body[: end + 1]), ""]
        is_try = first == "PUSH_EXC_INFO" and second != "WITH_EXCEPT_START"
        swallows = second == "POP_TOP" or any(name.startswith(("CHECK_E", "POP_EXCEPT")) for name in (second, *rest))
        return (is_try and swallows) or self.may_catch(body[end])


@dataclass
class _Path:
    """The stack and the variables along one path through the code."""

    stack: list[_Symbol] = field(default_factory=list)
    variables: dict[str, _Symbol] = field(default_factory=dict)
    asked: _Symbol | None = None
    answer: bool = False

    def fork(self, **changes: Any) -> "_Path":
        return _Path(**{**vars(self), "stack": list(self.stack), "variables": dict(self.variables), **changes})

    def top(self, count: int) -> list[_Symbol]:
        self.stack[:0] = [_Symbol() for _ in range(count - len(self.stack))]  # pushed before the path began
        return self.stack[len(self.stack) - count :]

    def pop(self, count: int = 1) -> list[_Symbol]:
        popped = self.top(count)
        del self.stack[len(self.stack) - count :]
        return popped

    def truth(self, symbol: _Symbol) -> bool | None:
        if symbol.kind == "not":
            inner = self.truth(symbol.operands[0])
            return None if inner is None else not inner
        return self.answer if symbol is self.asked else None

    def knowledge(self) -> tuple[Any, ...]:
        places = itertools.chain(enumerate(reversed(self.stack)), self.variables.items())
        return tuple((place, self.truth(symbol)) for place, symbol in places if self.truth(symbol) is not None)

    def run(self, instruction: dis.Instruction, jump: bool = False) -> None:
        name, argument, count = instruction.opname, instruction.argval, instruction.arg or 0
        effect = dis.stack_effect(instruction.opcode, instruction.arg, jump=jump)
        if name.startswith(("LOAD", "STORE")) and any(kind in name for kind in _VARIABLES) and "FROM" not in name:
            if name == "LOAD_GLOBAL" and effect == 2:
                self.stack.append(_Symbol("null"))
            actions = [word for word in name.split("_") if word in ("LOAD", "STORE")]  # some instructions do two
            for action, variable in zip(actions, argument if len(actions) == 2 else [argument], strict=True):
                self._load(variable) if action == "LOAD" else self._store(variable)
        elif name == "LOAD_CONST":
            self.stack.append(_Symbol("constant", argument))
        elif name == "LOAD_ASSERTION_ERROR" or (name == "LOAD_COMMON_CONSTANT" and count == 0):
            self.stack.append(_Symbol("constant", AssertionError))
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            self.stack += [_Symbol("attribute", argument, tuple(self.pop())), *[_Symbol("null")] * effect]
        elif name == "PUSH_NULL":
            self.stack.append(_Symbol("null"))
        elif name in ("CALL", "CALL_KW"):
            slots = self.pop(count + 2 + (name == "CALL_KW"))[: count + 2]
            operands = tuple(each for each in slots if each.kind != "null")
            is_cast = operands[0].kind == "variable" and operands[0].value == "bool" and len(operands) == 2
            self.stack.append(operands[1] if is_cast else _Symbol("call", None, operands))
        elif name == "UNARY_NOT":
            self.stack.append(_Symbol("not", None, tuple(self.pop())))
        elif name == "COPY":
            self.stack.append(self.top(count)[0])
        elif name == "SWAP":
            self.stack[-1], self.stack[-count] = self.top(count)[0], self.stack[-1]
        elif name in ("TO_BOOL", "MAKE_FUNCTION", "SET_FUNCTION_ATTRIBUTE"):  # a function's code stands for it
            self.stack.append(self.pop(1 - effect)[-1])
        elif name == "POP_TOP" or "JUMP" in name:
            self.pop(-effect)
        else:  # whatever it does, it may also replace the value on top
            popped = 0 if effect > 0 and name.startswith(("LOAD", "BUILD")) else max(1, 1 - effect)
            self.pop(popped)
            is_container = name in ("BUILD_LIST", "BUILD_TUPLE", "BUILD_MAP")
            self.stack += [_Symbol("container" if is_container else "unknown") for _ in range(popped + effect)]

    def _load(self, name: str) -> None:
        self.stack.append(self.variables.setdefault(name, _Symbol("variable", name)))

    def _store(self, name: str) -> None:
        [self.variables[name]] = self.pop()
        if self.truth(self.variables[name]) is not None and not name.startswith(_PYTEST_TEMPORARY):
            raise _StoredError


@functools.lru_cache(maxsize=4096)
def _site(code_object: CodeType, offset: int) -> _Site | None:
    code, path = _Code(code_object), _Path()
    index = code.index(offset)
    for instruction in code.leading_to(index):
        path.run(instruction)

    asking, compared = code.instructions[index], []
    if _jumps_if(asking) is None and asking.opname not in ("TO_BOOL", "UNARY_NOT"):
        # Other built-in functions ask too, as `any` does of each item, but their result is not the answer.
        if asking.opname == "COMPARE_OP" and asking.argrepr.startswith("bool"):
            compared = path.top(2)
        elif asking.opname != "CALL" or not any(map(_is_conversion, path.top(asking.argval + 2)[:2])):
            return None
        path.run(asking)
        index += 1
    [path.asked] = path.top(1)
    # The user's own variables hold the tensor, and not the answer.
    path.variables = {
        name: symbol
        for name, symbol in path.variables.items()
        if symbol is not path.asked or name.startswith(_PYTEST_TEMPORARY)
    }

    try:
        if_false, if_true = (_failure(code, index, path.fork(answer=answer)) for answer in (False, True))
    except _StoredError:
        return None
    failure = if_false or if_true
    return _Site(if_true is None, failure, compared) if failure and not (if_false and if_true) else None


def _failure(code: _Code, start: int, path: _Path) -> _Failure | None:
    """What is raised, if every path from here raises and nothing in this code can catch it."""
    failures, seen, pending = [], set(), [(start, path)]
    written = None  # the message of an assert that pytest has rewritten
    while pending:
        index, path = pending.pop()
        if (state := (index, path.knowledge())) in seen:
            continue
        seen.add(state)
        instruction, failure = code.instructions[index], None
        if instruction.opname == "RAISE_VARARGS":
            failure = _raised(path.top(instruction.argval)[0] if instruction.argval else _Symbol())
        elif instruction.opname in _EXITS or instruction.opname == "YIELD_VALUE":
            return None
        elif instruction.opcode in dis.hasjrel:
            condition, truth = _jumps_if(instruction), path.truth(path.top(1)[0])
            jumps = [False, True] if condition is None or truth is None else [truth == condition]
            for jump in [True] if instruction.opname in _JUMPS else jumps:
                branch = path.fork()
                branch.run(instruction, jump)
                pending.append((code.index(instruction.argval) if jump else index + 1, branch))
            continue
        else:
            path.run(instruction)
            if instruction.opname.startswith("CALL") and (call := path.stack[-1]).kind == "call":
                failure = _failed_check(call, path)
                written = call.operands[-1] if call.operands[0].value == "_format_assertmsg" else written
        if failure is None:
            pending.append((index + 1, path))
        elif code.may_catch(instruction):
            return None
        else:
            failures.append(failure._replace(message=written or failure.message))
    return failures[0] if failures else None


def _raised(exception: _Symbol) -> _Failure:
    error, *arguments = exception.operands if exception.kind == "call" else [exception]
    return _Failure(error, arguments[0] if len(arguments) == 1 else _Symbol())


def _failed_check(call: _Symbol, path: _Path) -> _Failure | None:
    function, *arguments = call.operands
    if function.kind not in ("variable", "attribute") or function.value not in _CHECKS:
        return None
    known = _CHECKS[function.value]
    error, condition, message, *_ = *([_Symbol("constant", known)] if known else []), *arguments, *[_Symbol()] * 3
    return _Failure(error, message, function) if path.truth(condition) is False else None


def _jumps_if(instruction: dis.Instruction) -> bool | None:
    return True if "IF_TRUE" in instruction.opname else False if "IF_FALSE" in instruction.opname else None


def _is_conversion(function: _Symbol) -> bool:
    return (function.kind, function.value) in (("attribute", "item"), ("variable", "bool"))


def _resolve(symbol: _Symbol, frame: FrameType) -> Any:
    """Its value, or None if that cannot be had without running the user's code."""
    if symbol.kind == "attribute":
        return inspect.getattr_static(_resolve(symbol.operands[0], frame), symbol.value, None)
    if symbol.kind == "variable":
        scopes = frame.f_locals, frame.f_globals, frame.f_builtins
        return next((scope[symbol.value] for scope in scopes if symbol.value in scope), None)
    return symbol.value


def _text(message: Any) -> str | None:
    """A string, or the one that a function does nothing but return."""
    code = message.__code__ if isinstance(message, FunctionType) else message
    if isinstance(code, CodeType):
        load, *rest = _Code(code).instructions
        is_plain = [each.opname for each in rest] in ([], ["RETURN_VALUE"])
        if is_plain and load.opname.endswith("_CONST"):
            message = load.argval
        elif is_plain and load.opname == "LOAD_DEREF" and message is not code:
            message = inspect.getclosurevars(message).nonlocals[load.argval]
    return message if isinstance(message, str) else None
