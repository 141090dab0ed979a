"""Reads from a function's bytecode which names it may use or assign, and whether it tests for NaN."""

from __future__ import annotations

import dis
import inspect
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import FrameType, FunctionType
from typing import Any

from nanguard._owners import Owner, owner_of, owner_of_module

_ASSIGNS = frozenset({"STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "DELETE_ATTR"})
_OF_GLOBALS = frozenset({"LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL", "DELETE_GLOBAL"})
_A_TEST = re.compile(r"is_?(nan|inf|finite)$")
_DEEPEST = 4  # calls from a watched function to its test


@dataclass(frozen=True, eq=False)
class Names:
    """The names in one function. Only ``used`` is read from the code of torch and other frameworks.

    Attributes:
        used: All of them, and its strings, which it may pass to ``getattr``.
        assigned: The attributes and global variables that it may set or delete.
        variables: The global variables that it may read or assign.
        imports: The modules that its own ``import`` statements may mean.
    """

    used: frozenset[str] = frozenset()
    assigned: frozenset[str] = frozenset()
    variables: frozenset[str] = frozenset()
    imports: frozenset[str] = frozenset()


def names_in(frame: FrameType) -> Names:
    """Return the names in a frame's code. This is too slow to call without ``per_code``."""
    code = frame.f_code
    constants = (each for c in code.co_consts for each in (c if isinstance(c, tuple) else (c,)))
    strings = {each for each in constants if isinstance(each, str)}
    used = frozenset({code.co_name, *code.co_names, *strings})
    if not owner_of(frame).is_user:
        return Names(used)
    assigned, variables, imports = set(), set(), set()
    for instruction in dis.get_instructions(code):
        name = instruction.argval
        if instruction.opname in _ASSIGNS:
            assigned.add(name)
        if instruction.opname in _OF_GLOBALS:
            variables.add(name)
        if instruction.opname == "IMPORT_NAME":
            relative = f"{frame.f_globals.get('__package__')}.{name}".rstrip(".")
            imports |= {name, name.partition(".")[0], relative}
    if not variables.isdisjoint(("setattr", "globals")):
        assigned |= strings
    if "globals" in variables:
        variables |= strings
    return Names(used, frozenset(assigned), frozenset(variables), frozenset(imports))


def tests_for_nan(function: Callable[..., Any], objects: Iterable[Any]) -> bool:
    """Return whether a function, or a helper that it names, uses ``isnan``, ``isinf`` or ``isfinite``."""
    found = with_helpers([function], objects)
    return any(owner.is_user and any(map(_A_TEST.match, each.__code__.co_names)) for each, owner in found)


def with_helpers(level: list[Any], objects: Iterable[Any]) -> Iterator[tuple[FunctionType, Owner]]:
    """Yield the Python functions of some callables and of the helpers that they name, each with its owner.

    A helper is a global, a variable of a closure, or a method of a ``self`` or of one of ``objects``.
    """
    classes = set(map(type, objects))
    for _ in range(_DEEPEST):
        helpers: list[Any] = []
        for each in level:
            each = getattr(each, "func", each)  # of a partial
            classes.add(type(getattr(each, "__self__", each)))
            each = inspect.unwrap(getattr(each, "__func__", each))
            if not inspect.isfunction(each):
                helpers += [getattr(type(each), name, None) for name in ("forward", "__call__")]
                continue
            owner, names = (
                owner_of_module(each.__module__ or "", each.__code__.co_filename),
                each.__code__.co_names,
            )
            yield each, owner
            if owner is not Owner.FRAMEWORK:
                named = inspect.getclosurevars(each)
                helpers += [*named.nonlocals.values(), *named.globals.values()]
                helpers += [getattr(kind, name, None) for kind in classes for name in names]
        level = list({id(each): each for each in helpers if callable(each)}.values())
