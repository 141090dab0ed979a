"""From what was traced or audited to a cause."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from nanguard._diagnosis import hints
from nanguard._diagnosis.batch import inputs, row_count, with_rows
from nanguard._diagnosis.call import Call
from nanguard._diagnosis.lineage import Birth, Births, faults, is_bad
from nanguard._diagnosis.replay import Replay
from nanguard._diagnosis.samples import guilty_rows
from nanguard._incident import Cause, listed
from nanguard._measure.kernels import local
from nanguard._setup import Setup

_MOST_SUSPECTS = 4
_MOST_INDICES = 4


def bad_inputs(call: Call) -> dict[str, Tensor]:
    return {path: tensor for path, tensor in inputs(call.arguments) if is_bad(tensor)}


def choose(replay: Replay, births: Births) -> Birth | None:
    """Of several births that met, the first that does the harm with the others made finite."""
    suspects = faults(births)
    if len(suspects) < 2:
        return next(iter(suspects or births), None)
    for suspect in suspects[:_MOST_SUSPECTS]:
        if suspect in (replay.run(heal=set(suspects) - {suspect}).births or ()):
            return suspect
    return None


def without_a_birth(births: Births, reasons: Collection[str]) -> Cause:
    if births:
        return Cause(hint="several non-finite values met, and none was enough alone")
    if "exception" in reasons:
        hint = "a finite value is out of range, such as a scale that underflowed to 0: clamp it"
        return Cause(hint=hint, _what="a value check failed, with no NaN or Inf behind it")
    return Cause(hint=hints.NORM_OVERFLOW, _what="the gradient norm overflows, with no NaN or Inf")


def with_indices(cause: Cause, calls: Sequence[Call]) -> Cause:
    """For bad input, add where in the tensor it is."""
    for call in calls if cause.input else ():
        tensor = bad_inputs(call).get(cause.input or "")
        if tensor is not None and tensor.layout is torch.strided and tensor.ndim:
            bad = ~local(tensor).isfinite()
            has_rows = len(bad) == row_count(call.arguments)
            rows = bad.reshape(len(bad), -1).any(1).nonzero().flatten().tolist() if has_rows else []
            indices = bad.nonzero()
            more = f" and {len(indices) - _MOST_INDICES} more" if len(indices) > _MOST_INDICES else ""
            at = listed(indices[:_MOST_INDICES].tolist()) + more
            return replace(cause, samples=tuple(rows), _what=f"{cause._what} at {at}")
    return cause


def with_samples(cause: Cause, replay: Replay, birth: Birth | None) -> Cause:
    def is_faulty(rows: Sequence[int]) -> bool:
        again = replay.run(with_rows(replay.call.arguments, rows)).births
        return again is not None and (birth is None or birth in again)

    try:
        return replace(cause, samples=guilty_rows(row_count(replay.call.arguments), is_faulty))
    except Exception:  # the function does not take its rows in another order
        return replace(cause, samples=())


def the_optimizer(setup: Setup, name: str) -> Cause:
    hint = "check the learning rate and eps, and for gradients that are exactly 0 or enormous"
    for group in (group for optimizer in setup.optimizers for group in optimizer.param_groups):
        if any(setup.names.get(id(p)) == name and p.dtype is torch.float16 for p in group["params"]):
            eps = group.get("eps")
            underflows = isinstance(eps, float) and eps < 3e-8
            hint = hints.EPS_UNDERFLOW if underflows else "float16 overflows above 65504: use bfloat16"
    what = f"an update made {name} or its optimizer state non-finite, from finite gradients"
    return Cause(phase="optimizer", module=name.rpartition(".")[0] or None, hint=hint, _what=what)
