"""Optimizers that wrap others."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any


def parameter_ids(optimizer: Any) -> set[int]:
    return {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}


def _is_optimizer(thing: object) -> bool:
    """A framework's proxy need not be one of torch's."""
    is_named_so = any("Optimizer" in kind.__name__ for kind in type(thing).__mro__)
    return is_named_so and hasattr(thing, "param_groups")


def layers(optimizer: Any) -> list[Any]:
    """An optimizer or a proxy, and all that it wraps."""
    found = [optimizer]
    for each in found:
        inner = (value for value in list(vars(each).values()) if _is_optimizer(value))
        found += [value for value in inner if not any(value is seen for seen in found)]
    return found


def updating(optimizers: Sequence[Any]) -> list[Any]:
    """Of a wrapper and what it wraps, those whose ``step`` is sure to be called for every parameter."""
    left_out: set[int] = set()
    for outer in optimizers:
        if inner := [each for each in layers(outer)[1:] if each in optimizers]:
            is_covered = parameter_ids(outer) <= set().union(*map(parameter_ids, inner))
            left_out.update(map(id, [outer] if is_covered else inner))
    return [each for each in optimizers if id(each) not in left_out]
