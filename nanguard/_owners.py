"""Tells whose code a frame or a Python module holds. It needs only the standard library."""

from __future__ import annotations

import sys
import sysconfig
from enum import Enum, auto
from functools import lru_cache
from types import FrameType

OWN_PACKAGES = frozenset({"nanguard", "lightning_nanguard", "accelerate_nanguard"})
_FRAMEWORKS = frozenset({
    "torch", "numpy", "triton", "bitsandbytes", "accelerate", "deepspeed",
    "lightning", "lightning_fabric", "pytorch_lightning", "tqdm",
})  # fmt: skip


class Owner(Enum):
    """Whose code it is."""

    GUARD = auto()
    FRAMEWORK = auto()  # Python's standard library, torch, and what serves a model without being part of it
    LIBRARY = auto()  # any other installed package, which may well hold the model or the loss
    SCRIPT = auto()  # what is not installed

    def __init__(self, _: int) -> None:
        # Whether the code may be the user's model or loss, so that it can be blamed and may keep state.
        self.is_user = self.name in ("LIBRARY", "SCRIPT")


@lru_cache(maxsize=4096)
def owner_of_module(name: str, file: str) -> Owner:
    """Return the owner of a module. ``file`` is empty if it has none."""
    package = name.partition(".")[0]
    if package in OWN_PACKAGES:
        return Owner.GUARD
    if package in _FRAMEWORKS or name in sys.builtin_module_names:
        return Owner.FRAMEWORK
    if "site-packages" in file or "dist-packages" in file:
        return Owner.LIBRARY
    return Owner.FRAMEWORK if file.startswith((sysconfig.get_path("stdlib"), "<frozen")) else Owner.SCRIPT


def owner_of(frame: FrameType) -> Owner:
    return owner_of_module(frame.f_globals.get("__name__") or "", frame.f_code.co_filename)
