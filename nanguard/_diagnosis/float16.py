"""Finds the modules that must run in float32 for a step to stop overflowing float16.

One overflow hides the next, as all that follows it is non-finite. So the step is replayed with the modules
found so far in float32, until it is finite. That last replay is the proof.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from nanguard._core.training import Training
from nanguard._diagnosis.errors import ReplayAborted
from nanguard._diagnosis.replay.run import Replay
from nanguard._diagnosis.trace.dispatch import DOMAINS
from nanguard._diagnosis.trace.provenance import Source, faults
from nanguard._float32 import keep_modules_in_float32
from nanguard._incident import Cause, proved
from nanguard._patches import Patches
from nanguard._torch.modules import own_buffers, own_parameters

_LARGEST = torch.finfo(torch.float16).max
_MOST_REPLAYS = 64


@dataclass(frozen=True)
class Float32Modules:
    """The modules that make a step finite when they run in float32.

    Attributes:
        sizes: The magnitude that each reached, by its name. ``None`` if that is not known.
        has_float16_weights: Whether the model's weights are float16. The proof then had them in float32, and
            ran under autocast.
    """

    sizes: dict[str, float | None]
    has_float16_weights: bool

    def added_to(self, cause: Cause) -> Cause:
        """Return the cause with these modules in its hint, and among what is proved."""
        each = ", ".join(f"{name} reaches {size:.3g}" if size else name for name, size in self.sizes.items())
        fix = f"nanguard.keep_in_float32(model, {list(self.sizes)})"
        if self.has_float16_weights:
            fix = f"the weights in float32, torch.autocast around the model, and  {fix}"
        hint = f"float16 overflows above 65504: {each}. The step is finite with  {fix}  Or use bfloat16"
        facts = replace(
            proved(cause), float32_modules=tuple(self.sizes), has_float16_weights=self.has_float16_weights
        )
        return replace(cause, hint=hint, _proved=facts)


def is_float16_overflow(source: Source) -> bool:
    """Return whether a source is a result that was too large for float16, as far as the trace can tell."""
    if source.dtype is not torch.float16 or not source.op or source.from_mask or source.empty_operand:
        return False
    if source.size is not None and source.size > _LARGEST:
        return True
    is_pole = source.op in ("div", "reciprocal") or (source.op in DOMAINS and source.op != "pow")
    return not is_pole and "NaN" not in source.kinds


def find_float32_modules(training: Training, replay: Replay, first: Source) -> Float32Modules | None:
    """Return the innermost modules that make the step finite in float32, or ``None`` if there are none.

    There are none if a value overflows outside every module, or in a module that casts to float16 itself.
    """
    has_float16_weights = any(each.dtype is torch.float16 and each.ndim > 1 for each in training.parameters)
    if has_float16_weights and training.is_sharded:
        return None
    sizes: dict[str, float | None] = {}
    source = first
    try:
        for _ in range(_MOST_REPLAYS):
            name = source.site.module
            if name is None or not is_float16_overflow(source) or any(_is_in(name, each) for each in sizes):
                return None
            sizes = {each: size for each, size in sizes.items() if not _is_in(each, name)}
            sizes[name] = source.size if source.size and source.size > _LARGEST else None
            within = _in_float32(training, sizes, has_float16_weights)
            sources = replay.run(
                within=within, autocast=torch.float16 if has_float16_weights else None
            ).sources
            if sources is None:
                return Float32Modules(sizes, has_float16_weights)
            if not (remaining := faults(sources)):
                return None
            source = remaining[0]
    except (Exception, ReplayAborted):  # the model does not take float32 there
        pass
    return None


def _is_in(name: str, outer: str) -> bool:
    return name == outer or name.startswith(f"{outer}.")


@contextmanager
def _in_float32(training: Training, names: Collection[str], widens_weights: bool) -> Iterator[None]:
    """Run the block with the named modules in float32, and if asked with all float16 weights widened.

    The modules are given float32 copies. To change a parameter's own type would detach DDP's hooks from it.
    """
    patches = Patches()
    try:
        tables: list[Any] = [
            own(module) for _, module in training.modules for own in (own_parameters, own_buffers)
        ]
        for table in tables if widens_weights else ():
            for key, tensor in list(table.items()):
                if tensor is not None and tensor.dtype is torch.float16:
                    patches.on_undo(partial(table.__setitem__, key, tensor))
                    table[key] = tensor.float()
        keep_modules_in_float32(training.modules, names, patches)
        yield
    finally:
        patches.undo()
