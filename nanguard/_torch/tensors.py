"""Tensors' versions and local parts, and the kernels that take a whole list."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

Stamp = dict[int, int]  # each tensor's version, by its id
JOINABLE = (torch.float32, torch.bfloat16)  # which have the same range
SMALL = 1 << 15  # elements of all tensors, up to which one copy and one norm beat a norm for each
_VERSION = attrgetter("_version")


def local(tensor: Any) -> Tensor:
    """This rank's part of a tensor, sharing its memory."""
    if type(tensor) is Tensor:
        return tensor
    if hasattr(tensor, "_local_tensor"):  # DTensor; to_local() would add an autograd node
        tensor = tensor._local_tensor
        return tensor.trigger_wait() if hasattr(tensor, "trigger_wait") else tensor
    shard = getattr(tensor, "ds_tensor", None)  # ZeRO 3, whose padding may be uninitialised memory
    if shard is None:
        return tensor
    start = torch.distributed.get_rank(tensor.ds_process_group) * shard.numel()
    return shard[: max(tensor.ds_numel - start, 0)]


def version(tensor: Tensor) -> int:
    """How often the tensor has been written to, other than through ``.data``."""
    try:
        return tensor._version
    except RuntimeError:  # made under inference_mode, which keeps no count
        return 0


def stamp(tensors: Sequence[Tensor]) -> Stamp:
    try:
        return dict(zip(map(id, tensors), map(_VERSION, tensors)))  # noqa: B905
    except RuntimeError:
        return {id(tensor): version(tensor) for tensor in tensors}


def joined(tensors: list[Tensor]) -> Tensor | None:
    """A copy of all their elements in one vector, if they are ``JOINABLE`` tensors on the CPU."""
    if len(tensors) < 2:  # of one, torch would give a view
        return None
    try:
        flat = torch._C._nn.flatten_dense_tensors(tensors)
    except RuntimeError:  # one is sparse, or elsewhere
        return None
    return flat if type(flat) is Tensor and flat.is_cpu and flat.dtype in JOINABLE else None


def drop_empty_hook_table(tensor: Tensor) -> None:
    """Or backward would still call into Python for this tensor."""
    if not tensor._backward_hooks:
        tensor._backward_hooks = None


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def stored_values(sparse: Tensor) -> Tensor:
    return sparse._values() if sparse.is_sparse else sparse.values()


def without_autocast() -> AbstractContextManager[None]:
    """The guard may run inside the loop's autocast, which would cast gradients and refuses some mixtures."""
    return torch._C._DisableAutocast()


def norms(tensors: list[Tensor], order: float = 2, dtype: torch.dtype | None = None) -> Sequence[Tensor]:
    return torch._foreach_norm(tensors, order, dtype)


def roots(tensors: list[Tensor]) -> Sequence[Tensor]:
    return torch._foreach_sqrt(tensors)


def products(tensors: list[Tensor], factors: list[float]) -> list[Tensor]:
    return list(torch._foreach_mul(tensors, factors))


def copy_all_(targets: list[Tensor], sources: list[Tensor]) -> None:
    torch._foreach_copy_(targets, sources)


def fill_with_negative_zero_(tensors: list[Tensor]) -> None:
    torch._foreach_zero_(tensors)
    torch._foreach_neg_(tensors)
