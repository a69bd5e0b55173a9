"""The names that a piece of code reads and writes, from its bytecode."""

import dis
import types
import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple

MUTATORS = {
    *("append", "appendleft", "extend", "extendleft", "insert", "add", "update", "setdefault"),
    *("pop", "popleft", "popitem", "remove", "discard", "clear", "sort", "reverse", "rotate", "move_to_end"),
}


class Names(NamedTuple):
    """What some code names. String constants count as names, since they may be keys."""

    globals: frozenset[str]
    imports: frozenset[str]
    mentioned: frozenset[str]
    stored: frozenset[str]  # the globals, attributes and cells that it binds or deletes
    near_item_stores: frozenset[str]  # on a line such as `a[i] = b` or `a += b`
    near_mutators: frozenset[str]  # on a line such as `a.append(b)`


_names: weakref.WeakKeyDictionary[types.CodeType, dict[bool, Names]] = weakref.WeakKeyDictionary()


def names_in(code: types.CodeType, with_nested: bool = True) -> Names:
    known = _names.setdefault(code, {})
    if with_nested not in known:
        known[with_nested] = _find_names(list(_instructions(code) if with_nested else dis.get_instructions(code)))
    return known[with_nested]


def _find_names(instructions: list[dis.Instruction]) -> Names:
    def line(instruction: dis.Instruction) -> int | None:
        return instruction.positions.lineno if instruction.positions else None

    def names(where: Callable[[dis.Instruction], bool]) -> frozenset[str]:
        return frozenset(each.argval for each in instructions if isinstance(each.argval, str) and where(each))

    def near(where: Callable[[dis.Instruction], bool]) -> frozenset[str]:
        lines = set(map(line, filter(where, instructions)))
        return names(lambda each: line(each) in lines)

    def stores_item(instruction: dis.Instruction) -> bool:
        is_in_place = instruction.opname == "BINARY_OP" and instruction.argrepr.endswith("=")
        return is_in_place or instruction.opname in ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR")

    return Names(
        globals=names(lambda each: each.opname.endswith("_GLOBAL")),
        imports=names(lambda each: each.opname == "IMPORT_NAME"),
        mentioned=names(lambda each: True),
        stored=names(lambda each: each.opname.startswith(("STORE", "DELETE")) and "FAST" not in each.opname),
        near_item_stores=near(stores_item),
        near_mutators=near(lambda each: isinstance(each.argval, str) and each.argval in MUTATORS),
    )


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    for instruction in dis.get_instructions(code):
        yield from (
            _instructions(instruction.argval) if isinstance(instruction.argval, types.CodeType) else [instruction]
        )
