"""Reads tensors' versions and local parts, and runs the kernels that take a whole list."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from nanguard._torch import look_up, or_else

Stamp = dict[int, int]  # each tensor's version, by its id
JOINABLE = (torch.float32, torch.bfloat16)  # which have the same range
_version = attrgetter("_version")
_SLOWER = "every step takes longer"
_flatten = look_up(lambda: torch._C._nn.flatten_dense_tensors, lambda tensors: None, _SLOWER)


@or_else(lambda dtensor: dtensor.detach().to_local(), "sharded tensors are read more slowly")
def _shard_of(dtensor: Any) -> Any:
    """Return what ``to_local()`` would, without the autograd node or the view that it may add."""
    return dtensor._local_tensor


def local(tensor: Any) -> Tensor:
    """Return this rank's part of a tensor, which shares its memory."""
    if type(tensor) is Tensor:
        return tensor
    if hasattr(tensor, "to_local"):
        tensor = _shard_of(tensor)
        return tensor.trigger_wait() if hasattr(tensor, "trigger_wait") else tensor
    shard = getattr(tensor, "ds_tensor", None)  # ZeRO 3, whose padding may be uninitialised memory
    if shard is None:
        return tensor
    start = torch.distributed.get_rank(tensor.ds_process_group) * shard.numel()
    return shard[: max(tensor.ds_numel - start, 0)]


def version(tensor: Tensor) -> int:
    """Return how often a tensor has been written to, other than through ``.data``."""
    try:
        return tensor._version
    except RuntimeError:  # made under inference_mode, which keeps no count
        return 0


def stamp(tensors: Sequence[Tensor]) -> Stamp:
    """Return each tensor's version by its id, from which a later change can be told."""
    try:
        return dict(zip(map(id, tensors), map(_version, tensors)))  # noqa: B905
    except RuntimeError:
        return {id(tensor): version(tensor) for tensor in tensors}


def are_small(tensors: Sequence[Tensor]) -> bool:
    """Return whether, on the CPU, one copy of these tensors and one norm beat a norm for each."""
    return sum(map(Tensor.numel, tensors)) <= min(max(len(tensors), 8) << 12, 1 << 19)


def joined(tensors: list[Tensor]) -> Tensor | None:
    """Copy all the tensors' elements into one vector, if they are ``JOINABLE`` tensors on the CPU."""
    if len(tensors) < 2:  # of one, torch would give a view
        return None
    try:
        flat = _flatten(tensors)
    except RuntimeError:  # one is sparse, or elsewhere
        return None
    return flat if type(flat) is Tensor and flat.is_cpu and flat.dtype in JOINABLE else None


@or_else(lambda tensor: None, _SLOWER)
def drop_empty_hook_table(tensor: Tensor) -> None:
    """Remove a tensor's table of hooks if it is empty, or backward would still call into Python for it."""
    if not tensor._backward_hooks:
        tensor._backward_hooks = None


@or_else(lambda tensor: tensor, _SLOWER)
def base_of(tensor: Tensor) -> Tensor | None:
    """Return the tensor of which this one is a view, if any."""
    return tensor._base


@or_else(lambda sparse: sparse.coalesce().values(), "sparse gradients are not zeroed in place")
def stored_values(sparse: Tensor) -> Tensor:
    return sparse._values() if sparse.is_sparse else sparse.values()


@contextmanager
def _autocast_off() -> Iterator[None]:
    kinds = [kind for kind in ("cpu", "cuda", "xpu", "mps") if torch.is_autocast_enabled(kind)]
    with ExitStack() as stack:
        for kind in kinds:
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield


@or_else(_autocast_off, _SLOWER)
def without_autocast() -> AbstractContextManager[None]:
    """Turn off the loop's autocast, which would cast the gradients and refuses some mixtures of types."""
    return torch._C._DisableAutocast()


def _norm_of_each(tensors: list[Tensor], order: float = 2, dtype: torch.dtype | None = None) -> list[Tensor]:
    return [torch.linalg.vector_norm(each, order, dtype=dtype) for each in tensors]


@or_else(_norm_of_each, _SLOWER)
def norms(tensors: list[Tensor], order: float = 2, dtype: torch.dtype | None = None) -> Sequence[Tensor]:
    return torch._foreach_norm(tensors, order, dtype)


@or_else(lambda tensors: list(map(torch.sqrt, tensors)), _SLOWER)
def roots(tensors: list[Tensor]) -> Sequence[Tensor]:
    return torch._foreach_sqrt(tensors)


@or_else(lambda tensors, factors: list(map(torch.mul, tensors, factors)), _SLOWER)
def products(tensors: list[Tensor], factors: list[float]) -> list[Tensor]:
    return list(torch._foreach_mul(tensors, factors))


@or_else(lambda targets, sources: list(map(Tensor.copy_, targets, sources)), _SLOWER)
def copy_all_(targets: list[Tensor], sources: list[Tensor]) -> None:
    torch._foreach_copy_(targets, sources)


@or_else(lambda tensors: [each.fill_(-0.0) for each in tensors], "a bad step takes longer")
def fill_with_negative_zero_(tensors: list[Tensor]) -> None:
    torch._foreach_zero_(tensors)
    torch._foreach_neg_(tensors)
