"""Kernels that find non-finite values without a temporary the size of the tensor."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from nanguard._incident import Counts, total

# While every probe is below this, no norm over up to 1e14 elements can overflow float32.
SAFE = 1e12
_LARGE = 1 << 16  # elements from which a threaded CPU kernel repays its own call
_CHUNK = 1 << 18
_HALF = (torch.float16, torch.bfloat16)
_ORDINARY = frozenset({torch.float32, torch.float64, *_HALF})
_PLAIN = (Tensor, torch.nn.Parameter)


def local(tensor: Any) -> Tensor:
    """This rank's part of a tensor, sharing its memory."""
    if hasattr(tensor, "_local_tensor"):  # DTensor; to_local() would add an autograd node
        tensor = tensor._local_tensor
        return tensor.trigger_wait() if hasattr(tensor, "trigger_wait") else tensor
    shard = getattr(tensor, "ds_tensor", None)  # ZeRO 3
    return tensor if shard is None else shard


def values(tensor: Tensor) -> Tensor | None:
    """The real floating-point numbers that this rank stores for a tensor, or ``None`` if it has none."""
    if torch.nn.parameter.is_lazy(tensor):
        return None
    tensor = local(tensor)
    if type(tensor) not in _PLAIN and hasattr(tensor, "__tensor_flatten__"):  # quantised, nested
        inner = (values(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])
        return next((part for part in inner if part is not None), None)
    tensor = tensor.detach()
    if tensor.layout is not torch.strided or tensor.is_nested:
        tensor = tensor._values() if tensor.is_sparse else tensor.values()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor)
    return tensor if tensor.is_floating_point() and tensor.numel() and not tensor.is_meta else None


def _flat(tensor: Tensor) -> Tensor | None:
    """A one-dimensional view in memory order, if the tensor has no gaps."""
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    return tensor.view(-1) if tensor.is_contiguous() else None


def _chunks(tensor: Tensor) -> Iterator[Tensor]:
    if tensor.numel() <= _CHUNK:
        yield tensor
    else:
        longest = max(range(tensor.ndim), key=tensor.size)
        for half in tensor.chunk(2, longest):
            yield from _chunks(half)


def probe(tensors: Sequence[Tensor], exact: bool = False) -> tuple[list[Tensor], bool]:
    """One scalar for each tensor, from one read, and whether the scalars are the tensors' norms.

    A scalar is the norm or, where that is faster, the largest magnitude. Either is non-finite if an
    element is. Nothing is read from the device. Call it with gradients disabled.
    """
    scalars: list[Any] = [None] * len(tensors)
    batches: dict[tuple[Any, torch.dtype], tuple[list[int], list[Tensor]]] = {}
    are_norms = True
    for index, tensor in enumerate(tensors):
        size = tensor.numel() if type(tensor) is Tensor and tensor.layout is torch.strided else 0
        if not size or tensor.dtype not in _ORDINARY:
            found = values(tensor)
            tensor = torch.zeros(1) if found is None else found
            size = tensor.numel()
        dtype, on_cpu = tensor.dtype, tensor.is_cpu
        if dtype not in _ORDINARY or (on_cpu and (size >= _LARGE or dtype is torch.float16)):
            scalars[index], is_norm = _probe_one(tensor, exact)
            are_norms &= is_norm
        else:
            indices, batch = batches.setdefault((on_cpu or tensor.device, dtype), ([], []))
            indices.append(index)
            batch.append(tensor)
    for (_, dtype), (indices, batch) in batches.items():
        # A healthy float16 norm overflows float16. On the CPU, widening would copy the tensor.
        widen = dtype in _HALF and (exact or not batch[0].is_cpu)
        norms = torch._foreach_norm(batch, 2, torch.float32) if widen else torch._foreach_norm(batch)
        if len(indices) == len(scalars):
            return list(norms), True
        for index, norm in zip(indices, norms, strict=True):
            scalars[index] = norm
    return scalars, are_norms


def _probe_one(tensor: Tensor, exact: bool) -> tuple[Tensor, bool]:
    flat = _flat(tensor)
    if tensor.element_size() >= 4:
        return (torch.linalg.vector_norm(tensor) if flat is None else torch.dot(flat, flat).sqrt_()), True
    if flat is not None and tensor.dtype in _HALF and not exact:
        low, high = torch.aminmax(flat)
        return torch.maximum(low.neg_(), high), False
    norms = [torch.linalg.vector_norm(chunk.float()) for chunk in _chunks(tensor)]
    return torch.linalg.vector_norm(torch.stack(norms)), True


def stack(scalars: Sequence[Tensor]) -> Tensor:
    """The scalars as one vector, on an accelerator if any of them is."""
    device = next((scalar.device for scalar in scalars if not scalar.is_cpu), None)
    return torch.stack(list(scalars) if device is None else [scalar.to(device) for scalar in scalars])


def count(tensor: Tensor) -> Counts:
    return _measure(tensor, squares=False)[0]


def _measure(tensor: Tensor, squares: bool) -> tuple[Counts, float]:
    counts, sum_of_squares = Counts(), 0.0
    found = values(tensor)
    for chunk in () if found is None else _chunks(found):
        chunk = chunk if chunk.dtype in _ORDINARY else chunk.float()
        masks = (chunk.isnan(), chunk.isposinf(), chunk.isneginf())
        here = Counts(*torch.stack([mask.count_nonzero() for mask in masks]).tolist())
        counts += here
        if squares and total(here) < chunk.numel():
            finite = chunk.nan_to_num(0.0, 0.0, 0.0)
            sum_of_squares += (finite.cpu() if finite.is_mps else finite).double().square_().sum().item()
    return counts, sum_of_squares


@torch.no_grad()
def survey(tensors: Sequence[Tensor], squares: bool = False) -> list[tuple[Counts, float]]:
    """Each tensor's counts and, if asked, the sum of squares of its finite elements.

    Clean tensors cost one read.
    """
    if not tensors:
        return []
    scalars = stack(probe(tensors, exact=squares)[0]).tolist()
    return [
        (Counts(), scalar * scalar) if math.isfinite(scalar) else _measure(tensor, squares)
        for tensor, scalar in zip(tensors, scalars, strict=True)
    ]


def flat_indices(tensor: Tensor, nan_only: bool = False) -> list[int]:
    found = values(tensor)
    assert found is not None
    found = found if found.dtype in _ORDINARY else found.float()
    return (found.isnan() if nan_only else ~found.isfinite()).flatten().nonzero().flatten().tolist()


def clamp_(tensor: Tensor) -> None:
    """Set the non-finite elements to zero."""
    if (found := values(tensor)) is not None:
        found.nan_to_num_(0.0, 0.0, 0.0)


def zero_(tensor: Tensor) -> None:
    if (found := values(tensor)) is not None:
        found.zero_()
