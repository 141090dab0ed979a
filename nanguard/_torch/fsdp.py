"""Reads and changes how FSDP treats a module under its mixed precision."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from nanguard._torch import or_else


def is_managed(module: nn.Module) -> bool:
    """Return whether FSDP 1 or 2 gathers this module's weights, or those of a module that it is in."""
    return getattr(module, "_is_fsdp_managed_module", False)


@or_else(lambda unit: None, "FSDP 2 may round the result of a float32 module to float16")
def stop_casting(unit: Any) -> Callable[[], None] | None:
    """Keep a module of ``fully_shard`` from casting its inputs and outputs, and return what undoes that."""
    state = unit._get_fsdp_state()
    policy = state._mp_policy
    state._mp_policy = replace(policy, cast_forward_inputs=False, output_dtype=None)
    return partial(setattr, state, "_mp_policy", policy)
