"""Looks into one tensor, for its non-finite values, its rows and its storage.

Most of this reads from the tensor's device, so it is not for the path of a clean step.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from nanguard._core.kernels import count, local, values
from nanguard._incident import kinds
from nanguard._torch.autograd import is_symbolic_zero, storage_id

_PLAIN = (Tensor, torch.nn.Parameter)
_FLOATS = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})


def is_ordinary(tensor: Tensor) -> bool:
    """Return whether a tensor is dense, real and of no subclass, so that it can be read as it is."""
    is_dense = type(tensor) in _PLAIN and tensor.layout is torch.strided and not tensor.is_nested
    return is_dense and tensor.dtype in _FLOATS and not (tensor.is_meta or hasattr(tensor, "ds_tensor"))


def has_nonfinite(tensor: Tensor) -> bool:
    """Return whether this rank's part of a tensor holds a NaN or an Inf. This reads from its device."""
    if is_symbolic_zero(tensor):
        return False
    found = tensor if not tensor.requires_grad and type(tensor) is Tensor and is_ordinary(tensor) else None
    if found is None and ((found := values(tensor)) is None or found.element_size() < 2):
        return False
    if not found.untyped_storage().nbytes():  # FSDP frees it
        return False
    return not math.isfinite(found.sum().item()) and math.isnan((found - found).sum().item())


def count_bad(tensor: Tensor) -> int:
    """Count an ordinary tensor's non-finite elements. Only for those is ``x - x`` not 0."""
    tensor = tensor.detach() if tensor.requires_grad else tensor
    return int((tensor - tensor).count_nonzero())


def is_additive_mask(path: str, tensor: Tensor) -> bool:
    """Return whether an input's only non-finite values are the -Inf of an attention mask.

    It must be called a mask, or be a matrix with nothing else in it but zeros.
    """
    if not is_ordinary(tensor) or kinds(count(tensor)) != ("-Inf",):
        return False
    return "mask" in path.lower() or (tensor.ndim > 1 and not tensor.detach().nan_to_num(neginf=0).any())


def wholly_nan_rows(tensor: Tensor) -> tuple[int, ...]:
    """Return the rows that hold nothing but NaN, if all of a tensor's non-finite values are in those."""
    if not is_ordinary(tensor) or tensor.ndim < 2 or tensor.numel() <= len(tensor):
        return ()
    rows = tensor.detach().isnan().flatten(1).all(1).nonzero().flatten().tolist()
    return tuple(rows) if len(rows) * tensor[0].numel() == count_bad(tensor) else ()


def storage_of(tensor: Tensor) -> torch.UntypedStorage | None:
    """Return the storage of a tensor's values, also for a sparse, sharded or wrapped one."""
    if type(tensor) is Tensor and tensor.layout is torch.strided:
        return tensor.untyped_storage()
    tensor = local(tensor)
    if tensor.layout is not torch.strided or hasattr(tensor, "__tensor_flatten__"):
        found = values(tensor)
        return None if found is None else found.untyped_storage()
    return tensor.untyped_storage()


def key_of(tensor: Tensor) -> int | None:
    """Return the id of a tensor's storage, which its views share."""
    storage = storage_of(tensor)
    return None if storage is None else storage_id(storage)


def has_plain_rows(tensor: Tensor) -> bool:
    """Return whether a tensor is dense and has rows with elements in them."""
    return tensor.layout is torch.strided and not tensor.is_nested and tensor.ndim > 0 and tensor.numel() > 0


def is_distinctive(tensor: Tensor) -> bool:
    """Return whether a tensor can tell one batch from another. A mask of ones cannot."""
    return has_plain_rows(tensor) and tensor.numel() > 1 and bool((tensor != tensor.flatten()[0]).any())


def rows_in(elements: Tensor) -> tuple[int, ...]:
    """Return the rows in which a boolean tensor has a true element."""
    return tuple(elements.reshape(len(elements), -1).any(1).nonzero().flatten().tolist())


def columns_in(elements: Tensor) -> tuple[int, ...]:
    """Return the same for its second dimension."""
    return rows_in(elements.transpose(0, 1)) if elements.ndim > 1 else ()


def are_equal(first: Tensor, second: Tensor) -> Tensor:
    """Compare two tensors element by element, with a NaN equal to a NaN."""
    return (first == second) | (first.isnan() & second.isnan())
