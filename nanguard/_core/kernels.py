"""Finds non-finite values in tensors. On a device, the launches and reads do not grow with their number."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from nanguard._incident import Counts
from nanguard._torch import tensors as ops
from nanguard._torch.tensors import local as local

# While every magnitude is below this, no norm over up to 1e14 elements can overflow float32.
SAFE = 1e12
OVERFLOWS = 2.0**64  # the square of a larger norm is beyond float32
_LARGE = 1 << 16  # elements from which a threaded CPU kernel repays its own call
_CHUNK = 1 << 18  # elements in a temporary on the CPU
_DEVICE_CHUNK = 1 << 24  # and on a device; float32 counts exactly up to here
_MOST_PER_LAUNCH = 1 << 30  # before torch 2.8, the CUDA kernel for a list overruns at 2**31 elements
_HALF = (torch.float16, torch.bfloat16)
_ORDINARY = frozenset({torch.float32, torch.float64, *_HALF})
_STRIDED, _FLOAT16, _FLOAT32 = torch.strided, torch.float16, torch.float32
_PLAIN = (Tensor, torch.nn.Parameter)
Kernel = Callable[[list[Tensor]], Sequence[Tensor]]


def values(tensor: Tensor) -> Tensor | None:
    """Return the real floating-point numbers that this rank stores for a tensor, if it has any."""
    # The 4-bit codes of bitsandbytes are labelled as floats, and float4 has no NaN or Inf.
    if (
        torch.nn.parameter.is_lazy(tensor)
        or hasattr(tensor, "quant_storage")
        or "float4" in str(tensor.dtype)
    ):
        return None
    tensor = local(tensor)
    if type(tensor) not in _PLAIN and hasattr(tensor, "__tensor_flatten__"):  # quantised, nested
        parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        inner = (values(part) for part in parts if isinstance(part, Tensor))
        return next((part for part in inner if part is not None), None)
    tensor = tensor.detach()
    if tensor.layout is not torch.strided or tensor.is_nested:
        tensor = ops.stored_values(tensor)
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor)
    return tensor if tensor.is_floating_point() and tensor.numel() and not tensor.is_meta else None


def _flat(tensor: Tensor) -> Tensor | None:
    """Return a one-dimensional view in memory order, if the tensor has no gaps."""
    if tensor.is_contiguous():
        return tensor.view(-1)
    tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    return tensor.view(-1) if tensor.is_contiguous() else None


def _chunks(tensor: Tensor, most: int) -> Iterator[Tensor]:
    if tensor.numel() <= most:
        flat = _flat(tensor)
        yield tensor if flat is None else flat
    else:
        longest = max(range(tensor.ndim), key=tensor.size)
        for half in tensor.chunk(2, longest):
            yield from _chunks(half, most)


def _widened_norms(tensors: list[Tensor]) -> Sequence[Tensor]:
    """Compute the norms in float32. On the CPU this copies each tensor."""
    return ops.norms(tensors, 2, _FLOAT32)


def _norms_by_dot(tensors: list[Tensor]) -> Sequence[Tensor]:
    """Compute the norms by ``dot``, which on the CPU uses every thread, where ``norm`` uses one."""
    return ops.roots([torch.dot(flat, flat) for flat in tensors])


def _norms_by_chunk(tensors: list[Tensor]) -> Sequence[Tensor]:
    def norm(tensor: Tensor) -> Tensor:
        chunks = _chunks(tensor, _CHUNK if tensor.is_cpu else _DEVICE_CHUNK)
        if tensor.is_cpu or tensor.dtype not in _ORDINARY:
            parts: Sequence[Tensor] = [torch.linalg.vector_norm(chunk.float()) for chunk in chunks]
        else:
            parts = ops.norms(list(chunks), 2, torch.promote_types(tensor.dtype, _FLOAT32))
        return torch.linalg.vector_norm(torch.stack(tuple(parts)))

    return list(map(norm, tensors))


def _largest_elements(tensors: list[Tensor]) -> Sequence[Tensor]:
    """Find each tensor's largest magnitude. In half precision on the CPU, only that is as fast as a read."""
    lows, highs = zip(*[torch.aminmax(flat) for flat in tensors], strict=True)
    return torch.maximum(torch.stack(lows).neg(), torch.stack(highs)).unbind()


def _kernel_for(tensor: Tensor, exact: bool) -> tuple[Kernel, Tensor]:
    """Choose the fastest kernel for a tensor, and the view to give it. ``exact`` asks for a true norm."""
    dtype, size = tensor.dtype, tensor.numel()
    if dtype not in _ORDINARY or (size > _MOST_PER_LAUNCH and not tensor.is_cpu):
        return _norms_by_chunk, tensor
    if not tensor.is_cpu:
        return _widened_norms if dtype in _HALF else ops.norms, tensor
    if dtype in _HALF and (exact or size == 1):
        return _widened_norms if size <= _CHUNK else _norms_by_chunk, tensor
    if size < _LARGE and dtype is not _FLOAT16:  # a healthy norm overflows float16
        return ops.norms, tensor
    if (flat := _flat(tensor)) is not None:
        return _largest_elements if dtype in _HALF else _norms_by_dot, flat
    return _norms_by_chunk if dtype is _FLOAT16 else ops.norms, tensor


def magnitudes(tensors: list[Tensor], exact: bool = False) -> tuple[Sequence[Tensor], bool]:
    """Return one scalar for each tensor, from one pass, and whether the scalars are the tensors' norms.

    A scalar is the norm or, where that is faster and ``exact`` allows it, the largest magnitude. Either is
    non-finite if an element is. Nothing is read from the device.
    """
    for tensor in tensors:
        is_plain = type(tensor) is Tensor and tensor.dtype is _FLOAT32 and tensor.layout is _STRIDED
        if not (is_plain and tensor.is_cpu and tensor.numel() < _LARGE):
            break
    else:  # for a small model, sorting the tensors would take longer than reading them
        return ops.norms(tensors) if tensors else [], True
    # Sorted first and run afterwards: Python code is slow in caches that a large read has just emptied.
    batches: defaultdict[tuple[Kernel, Any, torch.dtype], dict[int, Tensor]] = defaultdict(dict)
    for index, tensor in enumerate(tensors):
        is_plain = type(tensor) is Tensor and tensor.dtype in _ORDINARY and tensor.layout is _STRIDED
        if (found := tensor if is_plain and tensor.numel() else values(tensor)) is not None:
            kernel, found = _kernel_for(found, exact)
            batches[kernel, found.is_cpu or found.device, found.dtype][index] = found
    scalars: dict[int, Tensor] = {}
    with ops.without_autocast():
        for (kernel, _, _), batch in batches.items():
            scalars.update(zip(batch, kernel(list(batch.values())), strict=True))
    if len(scalars) < len(tensors):
        zero = torch.zeros((), device=next((scalar.device for scalar in scalars.values()), "cpu"))
        scalars = defaultdict(lambda: zero, scalars)
    return [scalars[index] for index in range(len(tensors))], all(
        key[0] is not _largest_elements for key in batches
    )


def _sorted_by(key: Callable[[Tensor], Any], tensors: Iterable[Tensor | None]) -> list[dict[int, Tensor]]:
    groups: defaultdict[Any, dict[int, Tensor]] = defaultdict(dict)
    for index, tensor in enumerate(tensors):
        if tensor is not None:
            groups[key(tensor)][index] = tensor
    return list(groups.values())


def alike(tensors: Iterable[Tensor | None]) -> list[dict[int, Tensor]]:
    """Sort the tensors, by position, into groups that one launch can take."""
    return _sorted_by(lambda tensor: (tensor.device, tensor.dtype), tensors)


def stack(scalars: Sequence[Tensor]) -> Tensor:
    """Return the scalars as one vector, on an accelerator if any of them is."""
    devices = {scalar.device for scalar in scalars if not scalar.is_cpu}
    with ops.without_autocast():
        if not devices or (len(devices) == 1 and not any(scalar.is_cpu for scalar in scalars)):
            return torch.stack(tuple(scalars))
        device = min(devices, key=str)
        runs = (torch.stack(tuple(run)) for _, run in groupby(scalars, lambda scalar: scalar.device))
        # MPS has no float64, and its non-blocking copy may read a host tensor after that has been freed.
        return torch.cat([run.float().to(device, non_blocking=device.type != "mps") for run in runs])


@cache
def _has_float64(device: torch.device) -> bool:
    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return False
    return True


def read(scalars: Sequence[Tensor]) -> list[float]:
    """Return the scalars' values, at one wait for each device."""
    found: dict[int, float] = {}
    for group in _sorted_by(lambda scalar: scalar.device, scalars):
        found.update(zip(group, stack(list(group.values())).tolist(), strict=True))
    return [found[index] for index in range(len(scalars))]


def read_norms(tensors: Iterable[Tensor]) -> list[float]:
    """Return the norm of this rank's part of each tensor, in float32 at least."""
    return read(magnitudes([each.detach() for each in tensors], exact=True)[0])


def joint_magnitude(tensors: list[Tensor]) -> Tensor:
    """Return one scalar for all the tensors. It is no smaller than any element, and non-finite if one is."""
    is_plain = tensors[0].is_cpu and set(map(type, tensors)) == {Tensor}
    if is_plain and ops.are_small(tensors) and (flat := ops.joined(tensors)) is not None:
        return torch.linalg.vector_norm(flat)
    scalars = magnitudes(tensors)[0]
    return stack(scalars).sum() if len(scalars) > 1 else scalars[0]


def _is_large_on_cpu(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.numel() >= _LARGE and tensor.is_cpu and tensor.layout is _STRIDED


def surely_finite(tensors: list[Tensor]) -> bool:
    """Return whether the tensors are proved finite. False may also mean that a sum has overflowed."""
    # The CPU's fastest read of bfloat16 is a sum. It is no magnitude, as huge elements may cancel.
    tensors = [
        each.sum() if each.dtype is torch.bfloat16 and _is_large_on_cpu(each) else each for each in tensors
    ]
    return not tensors or math.isfinite(joint_magnitude(tensors).item())


def _packs(tensors: Sequence[Tensor]) -> Iterator[tuple[list[int], list[Tensor]]]:
    """Yield chunks that together make one bounded temporary, with the position of each one's tensor."""
    for group in alike(map(values, tensors)):
        owners: list[int] = []
        chunks: list[Tensor] = []
        # Counting takes 12 bytes an element, so a 32nd at a time adds a tenth to the tensors' memory.
        share = min(max(sum(map(Tensor.numel, group.values())) // 32, _CHUNK), _DEVICE_CHUNK)
        room = most = _CHUNK if next(iter(group.values())).is_cpu else share
        for index, chunk in (
            (index, chunk) for index, each in group.items() for chunk in _chunks(each, most)
        ):
            if chunk.numel() > room:
                yield owners, chunks
                owners, chunks, room = [], [], most
            owners.append(index)
            chunks.append(chunk)
            room -= chunk.numel()
        yield owners, chunks


def _concatenated(chunks: list[Tensor]) -> tuple[Tensor, list[int]]:
    with ops.without_autocast():
        flat = torch.cat([chunk.reshape(-1) for chunk in chunks])
    return flat if flat.dtype in _ORDINARY else flat.float(), [chunk.numel() for chunk in chunks]


def _count_closely(tensors: Sequence[Tensor], squares: bool) -> list[tuple[Counts, float]]:
    """Do as ``count_nonfinite`` element by element, for tensors that are known or likely to be bad."""
    owners: list[int] = []
    scalars: list[Tensor] = []
    for indices, chunks in _packs(tensors):
        flat, sizes = _concatenated(chunks)
        tests = (flat.isnan, flat.isposinf, flat.isneginf)
        columns = [ops.norms(list(test().float().split(sizes)), 1) for test in tests]
        if squares:
            finite = (flat if _has_float64(flat.device) else flat.cpu()).nan_to_num_(0.0, 0.0, 0.0).double()
            columns.append(ops.norms(list(finite.split(sizes))))
        owners += indices
        scalars += (scalar for row in zip(*columns, strict=True) for scalar in row)
    found, numbers = [(Counts(), 0.0)] * len(tensors), iter(read(scalars))
    for index in owners:
        counts = Counts(int(next(numbers)), int(next(numbers)), int(next(numbers)))
        norm = next(numbers) if squares else 0.0
        found[index] = found[index][0] + counts, found[index][1] + norm * norm
    return found


def count(tensor: Tensor) -> Counts:
    """Count one tensor's NaN, +Inf and -Inf elements."""
    return _count_closely([tensor], squares=False)[0][0]


@torch.no_grad()
def count_nonfinite(tensors: Sequence[Tensor], squares: bool = False) -> list[tuple[Counts, float]]:
    """Count each tensor's non-finite elements and, if asked, sum the squares of its finite ones.

    Finite tensors cost one read between them, and the others one more.
    """
    # No list kernel takes float8, so that is counted at once.
    quick = {index: tensor for index, tensor in enumerate(tensors) if "float8" not in str(tensor.dtype)}
    norms = zip(quick, read(magnitudes(list(quick.values()), exact=squares)[0]), strict=True)
    found = {index: (Counts(), norm * norm) for index, norm in norms if math.isfinite(norm)}
    rest = [index for index in range(len(tensors)) if index not in found]
    found.update(zip(rest, _count_closely([tensors[index] for index in rest], squares), strict=True))
    return [found[index] for index in range(len(tensors))]


def flat_indices(tensor: Tensor, nan_only: bool = False) -> list[int]:
    found = values(tensor)
    assert found is not None
    found = found if found.dtype in _ORDINARY else found.float()
    return (found.isnan() if nan_only else ~found.isfinite()).flatten().nonzero().flatten().tolist()


def zero_nonfinite_elements_(tensors: Sequence[Tensor]) -> None:
    """Set the non-finite elements to zero."""
    for _, chunks in _packs(tensors):
        flat, sizes = _concatenated(chunks)
        parts = flat.nan_to_num_(0.0, 0.0, 0.0).split(sizes)
        ops.copy_all_(chunks, [part.view(chunk.shape) for part, chunk in zip(parts, chunks, strict=True)])


def zero_all_(tensors: Sequence[Tensor]) -> None:
    """Set every element to -0.0, by which the guard later knows its own zeros.

    The sign outlasts clipping, and the loop's ``zero_()`` never writes it.
    """
    for group in alike(map(values, tensors)):
        ops.fill_with_negative_zero_(list(group.values()))


def are_zeroed(tensors: list[Tensor]) -> bool:
    """Return whether every element is 0, and was not made so by ``zero_all_``."""
    first = next((found for found in map(values, tensors) if found is not None), None)
    signs = [] if first is None else [first[(0,) * first.ndim].signbit().float()]
    return not any(read([*magnitudes(tensors)[0], *signs]))
