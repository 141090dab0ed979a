"""Checks on the host what a device's kernel would assert. One failed assert ends a CUDA process."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from nanguard._diagnosis.unsafe import Unsafe

_INTEGERS = (torch.int32, torch.int64)
# Arguments that say where data lies, in ways that are not checked here.
_LAYOUTS = ("offsets", "lengths", "cum_seq", "cu_seq", "batch_sizes", "row_indices", "col_indices")
_UNCHECKED_OPS = ("sparse_coo", "max_unpool", "multilabel_margin_loss")


def _limits(name: str, given: Mapping[str, Any]) -> Iterator[tuple[Tensor, float, float]]:
    """Tensors, each with the lowest and highest value that it may hold."""
    subject, index, indices = given.get("self"), given.get("index"), given.get("indices")
    if isinstance(index, Tensor) and isinstance(subject, Tensor):
        if "dim" in given:
            size = subject.shape[given["dim"]] if subject.ndim else 1
            yield index, -size if name == "index_fill" else 0, size - 1
        else:
            yield index, -subject.numel(), subject.numel() - 1
    elif isinstance(indices, list | tuple) and isinstance(subject, Tensor):
        dim = 0
        for each in indices:
            if each is not None and each.dtype in _INTEGERS:
                yield each, -subject.shape[dim], subject.shape[dim] - 1
            dim += 1 if each is None or each.dtype in _INTEGERS else each.ndim
    elif name.startswith("embedding") and "backward" not in name:
        yield given["indices"], 0, len(given.get("weight", subject)) - 1
    elif name in ("nll_loss_forward", "nll_loss2d_forward", "multi_margin_loss"):
        target = given["target"]
        yield (
            target[target != given.get("ignore_index", -100)],
            0,
            given["self"].shape[given["self"].ndim > 1] - 1,
        )
    elif name == "binary_cross_entropy":
        yield from ((given["self"], 0, 1), (given["target"], 0, 1))
    elif name == "bernoulli" and isinstance(chance := given.get("p", subject), Tensor):
        yield chance, 0, 1
    elif name in ("poisson", "repeat_interleave"):
        yield given.get("repeats", subject), 0, torch.inf
    elif name == "multinomial":
        limits = torch.finfo(given["self"].dtype)
        yield from ((given["self"], 0, limits.max), (given["self"].sum(-1), limits.tiny, torch.inf))
    elif name == "masked_scatter":
        yield given["mask"].expand_as(given["self"]).sum(), 0, given["source"].numel()
    elif name == "assert_async":
        yield given["self"].bool(), 1, 1


def check(name: str, given: Mapping[str, Any], is_trial: bool) -> None:
    """``given`` has every argument by name. ``is_trial`` says that the batch is not the real step's."""
    for tensor, low, high in _limits(name, given):
        if tensor.numel() and not low <= tensor.min().item() <= tensor.max().item() <= high:
            raise Unsafe(f"it would have given {name} a value out of range")
    if is_trial and name.startswith(_UNCHECKED_OPS):
        raise Unsafe(f"the indices of {name} cannot be checked")
    for argument, value in given.items() if is_trial else ():
        is_layout = isinstance(value, Tensor) and any(word in argument for word in _LAYOUTS)
        if value is not None and (is_layout or (name, argument) == ("repeat_interleave", "output_size")):
            raise Unsafe(f"the {argument} of {name} cannot be checked")
