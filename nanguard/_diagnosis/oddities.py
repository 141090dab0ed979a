"""What a batch shows by itself: values that are non-finite or the largest there are, and no labels."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nanguard._diagnosis import hints
from nanguard._diagnosis.batch import inputs, row_count
from nanguard._diagnosis.call import Call
from nanguard._diagnosis.lineage import Birth, is_bad
from nanguard._incident import Cause, kinds, listed
from nanguard._measure.kernels import count, local

NON_FINITE, LARGEST, IGNORED = "non-finite", "largest", "ignored"
_IGNORE_INDEX = -100
_MOST_INDICES = 4


@dataclass(frozen=True)
class Oddity:
    kind: str
    path: str


def is_largest(tensor: Tensor) -> Tensor:
    """Where ``nan_to_num`` has stood in for an Inf. Float32's stays so large when it is widened."""
    narrowest = torch.float32 if tensor.dtype is torch.float64 else tensor.dtype
    size = tensor.detach().abs()
    return (size == torch.finfo(tensor.dtype).max) | (size == torch.finfo(narrowest).max)


def _kind(path: str, tensor: Tensor) -> str | None:
    if is_bad(tensor):
        return NON_FINITE
    if tensor.layout is not torch.strided or tensor.is_nested or not tensor.numel():
        return None
    if tensor.is_floating_point() and tensor.element_size() > 1:
        extremes = torch.stack(tensor.detach().aminmax())
        return LARGEST if "mask" not in path and is_largest(extremes).any() else None
    if tensor.dtype in (torch.int32, torch.int64) and tensor.ndim:
        predicted = tensor[:, 1:] if tensor.ndim == 2 and tensor.shape[1] > 1 else tensor  # a causal shift
        return IGNORED if (predicted == _IGNORE_INDEX).all() else None
    return None


def found_in(calls: Iterable[Call]) -> dict[Oddity, Call]:
    """Each with the first call that has it."""
    found: dict[Oddity, Call] = {}
    for call in calls:
        for path, tensor in inputs(call.arguments):
            if kind := _kind(path, local(tensor)):
                found.setdefault(Oddity(kind, path), call)
    return found


def describe(oddity: Oddity, call: Call) -> Cause:
    path = oddity.path
    if oddity.kind == IGNORED:
        return Cause(
            phase="input", input=path, hint=hints.NO_LABELS, _what=f"every label is ignored in {path}"
        )
    tensor = local(dict(inputs(call.arguments))[path])
    if oddity.kind == LARGEST:
        cause = Cause(phase="input", input=path, hint=hints.LARGEST, _what=f"{path} holds the largest float")
    else:
        cause = hints.describe(Birth("input", input=path, kinds=kinds(count(tensor))))
    if tensor.layout is not torch.strided or not tensor.ndim:
        return cause
    odd = is_largest(tensor) if oddity.kind == LARGEST else ~tensor.isfinite()
    has_rows = len(odd) == row_count(call.arguments)
    rows = odd.reshape(len(odd), -1).any(1).nonzero().flatten().tolist() if has_rows else []
    places = odd.nonzero()
    more = f" and {len(places) - _MOST_INDICES} more" if len(places) > _MOST_INDICES else ""
    at = listed(places[:_MOST_INDICES].tolist()) + more
    return replace(cause, samples=tuple(rows), _what=f"{cause._what} at {at}")
