"""Kernels that find non-finite values without a temporary the size of the tensor."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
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
_STRIDED, _FLOAT16 = torch.strided, torch.float16
_PLAIN = (Tensor, torch.nn.Parameter)
# The guard may run inside the loop's autocast, which would cast gradients and refuses some mixtures.
_without_autocast = torch._C._DisableAutocast
Kernel = Callable[[list[Tensor]], Sequence[Tensor]]


def local(tensor: Any) -> Tensor:
    """This rank's part of a tensor, sharing its memory."""
    if hasattr(tensor, "_local_tensor"):  # DTensor; to_local() would add an autograd node
        tensor = tensor._local_tensor
        return tensor.trigger_wait() if hasattr(tensor, "trigger_wait") else tensor
    shard = getattr(tensor, "ds_tensor", None)  # ZeRO 3, whose padding may be uninitialised memory
    if shard is None:
        return tensor
    start = torch.distributed.get_rank(tensor.ds_process_group) * shard.numel()
    return shard[: max(tensor.ds_numel - start, 0)]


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
    if tensor.is_contiguous():
        return tensor.view(-1)
    tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    return tensor.view(-1) if tensor.is_contiguous() else None


def _chunks(tensor: Tensor) -> Iterator[Tensor]:
    if tensor.numel() <= _CHUNK:
        yield tensor
    else:
        longest = max(range(tensor.ndim), key=tensor.size)
        for half in tensor.chunk(2, longest):
            yield from _chunks(half)


def _norms(tensors: list[Tensor]) -> Sequence[Tensor]:
    return torch._foreach_norm(tensors)


def _widened_norms(tensors: list[Tensor]) -> Sequence[Tensor]:
    """On the CPU this copies each tensor."""
    return torch._foreach_norm(tensors, 2, torch.float32)


def _norms_by_dot(tensors: list[Tensor]) -> Sequence[Tensor]:
    """On the CPU, ``dot`` uses every thread and ``norm`` only one."""
    return torch._foreach_sqrt([torch.dot(flat, flat) for flat in tensors])


def _norms_by_chunk(tensors: list[Tensor]) -> Sequence[Tensor]:
    norm = torch.linalg.vector_norm
    return [norm(torch.stack([norm(chunk.float()) for chunk in _chunks(tensor)])) for tensor in tensors]


def _magnitudes(tensors: list[Tensor]) -> Sequence[Tensor]:
    """In half precision on the CPU, only ``aminmax`` is as fast as a read."""
    lows, highs = zip(*[torch.aminmax(flat) for flat in tensors], strict=True)
    return torch.maximum(torch.stack(lows).neg(), torch.stack(highs)).unbind()


def probe(tensors: Sequence[Tensor], exact: bool = False) -> tuple[list[Tensor], bool]:
    """One scalar for each tensor, from one read, and whether the scalars are the tensors' norms.

    A scalar is the norm or, where that is faster, the largest magnitude. Either is non-finite if an
    element is. Nothing is read from the device.
    """
    # Sorted first and run afterwards: Python code is slow in caches that a large read has just emptied.
    batches: defaultdict[tuple[Kernel, Any, torch.dtype], dict[int, Tensor]] = defaultdict(dict)
    for index, tensor in enumerate(tensors):
        dtype, size = tensor.dtype, tensor.numel() if type(tensor) is Tensor else 0
        if not (size and dtype in _ORDINARY and tensor.layout is _STRIDED):
            found = values(tensor)
            tensor = torch.zeros(1) if found is None else found
            dtype, size = tensor.dtype, tensor.numel()
        on_cpu = tensor.is_cpu
        kernel: Kernel = _norms
        if dtype not in _ORDINARY:
            kernel = _norms_by_chunk
        elif dtype in _HALF and not on_cpu:
            kernel = _widened_norms
        elif dtype in _HALF and exact:
            kernel = _widened_norms if size <= _CHUNK else _norms_by_chunk
        elif on_cpu and (size >= _LARGE or dtype is _FLOAT16):  # a healthy norm overflows float16
            if (flat := _flat(tensor)) is not None:
                tensor, kernel = flat, _magnitudes if dtype in _HALF else _norms_by_dot
            elif dtype is _FLOAT16:
                kernel = _norms_by_chunk
        batches[kernel, on_cpu or tensor.device, dtype][index] = tensor
    scalars: list[Any] = [None] * len(tensors)
    for (kernel, _, _), batch in batches.items():
        with _without_autocast():
            results = kernel(list(batch.values()))
        if len(batches) == 1:
            return list(results), kernel is not _magnitudes
        for index, result in zip(batch, results, strict=True):
            scalars[index] = result
    return scalars, all(kernel is not _magnitudes for kernel, _, _ in batches)


def stack(scalars: Sequence[Tensor]) -> Tensor:
    """The scalars as one vector, on an accelerator if any of them is."""
    devices = {scalar.device for scalar in scalars if not scalar.is_cpu}
    if devices and (len(devices) > 1 or any(scalar.is_cpu for scalar in scalars)):
        device = min(devices, key=str)
        scalars = [scalar.to(device) for scalar in scalars]
    with _without_autocast():
        return torch.stack(tuple(scalars))


def surely_finite(tensors: Sequence[Tensor]) -> bool:
    """True proves it. False may also mean that a norm has overflowed."""
    return not tensors or math.isfinite(stack(probe(tensors)[0]).detach().max())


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
    clean = Counts()
    return [
        (clean, scalar * scalar) if math.isfinite(scalar) else _measure(tensor, squares)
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
