"""Keeps a NaN from binary cross-entropy on an accelerator, whose kernel would assert and end the process.

The loss becomes NaN instead, so the step is skipped and explained like any other. Nothing waits for the
device, and finite values give bitwise the same loss and gradients.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from nanguard._core.replaying import is_replaying
from nanguard._patches import Patches, SharedPatch
from nanguard._torch import or_else

_NO_REDUCTION = 0
_original: Any = None


def _binary_cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = _NO_REDUCTION, **kwargs: Any
) -> Any:
    """Run torch's function with 0.5 in place of each NaN or Inf, and make its result NaN there."""
    if torch.compiler.is_compiling() or input.is_cpu or kwargs or is_replaying():
        return _original(input, target, weight, reduction, **kwargs)
    zero_or_nan = (input.detach() + target.detach()).mul_(0)
    loss = _original(input.nan_to_num(0.5, 0.5, 0.5), target.nan_to_num(0.5, 0.5, 0.5), weight, reduction)
    return loss * (zero_or_nan if reduction == _NO_REDUCTION else zero_or_nan.sum()).add_(1)


@or_else(lambda _: None, "a NaN before binary cross-entropy ends the process on an accelerator")
def _install(patches: Patches) -> None:
    """TorchScript knows torch's functions by their ids, so the replacement is one that is never freed."""
    global _original
    torch.jit._builtins._register_builtin(_binary_cross_entropy, "aten::binary_cross_entropy")
    natives: Any = torch._C._nn
    _original, natives.binary_cross_entropy = natives.binary_cross_entropy, _binary_cross_entropy
    patches.on_undo(partial(setattr, natives, "binary_cross_entropy", _original))


bce_patch = SharedPatch(_install)
