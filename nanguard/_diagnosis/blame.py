"""From what was replayed or audited to a cause."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nanguard._diagnosis import hints, oddities
from nanguard._diagnosis.batch import inputs, row_count, with_rows
from nanguard._diagnosis.call import Call
from nanguard._diagnosis.deliveries import Loaders
from nanguard._diagnosis.lineage import Birth, Births, faults
from nanguard._diagnosis.oddities import IGNORED, LARGEST, NON_FINITE, Oddity
from nanguard._diagnosis.replay import Outcome, Replay, Symptom
from nanguard._diagnosis.samples import as_records, guilty_rows
from nanguard._diagnosis.sites import Site
from nanguard._diagnosis.unsafe import Unsafe
from nanguard._incident import Cause
from nanguard._setup import Setup
from nanguard._tree import rebuild_batch

_MOST_SUSPECTS = 4


def choose(replay: Replay, births: Births) -> Birth | None:
    """Of several births that met, the first that does the harm with the others made finite."""
    suspects = faults(births)
    if len(suspects) < 2:
        return next(iter(suspects or births), None)
    if unseen := [birth for birth in suspects if birth.unseen]:  # which cannot be made finite
        return unseen[0]
    for suspect in suspects[:_MOST_SUSPECTS]:
        if suspect in (replay.run(heal=set(suspects) - {suspect}).births or ()):
            return suspect
    return None


def is_needed_for_the_error(suspects: Collection[Birth], replay: Replay) -> bool:
    """One of torch's checks shows which value it refused. Any other error must go away with the values."""
    is_check = "exception" in replay.symptom.reasons
    return bool(suspects) and (is_check or replay.run(heal=suspects).births is None)


def of_birth(birth: Birth, calls: Sequence[Call], discarded_by_where: Collection[Site]) -> Cause:
    found = oddities.found_in(calls) if birth.input or hints.may_lack_labels(birth) else {}
    if (oddity := Oddity(NON_FINITE, birth.input or "")) in found:
        return oddities.describe(oddity, found[oddity])
    cause = hints.describe(birth, discarded_by_where)
    if ignored := [oddity.path for oddity in found if oddity.kind == IGNORED]:
        return replace(
            cause, hint=hints.NO_LABELS, _what=f"every label is ignored in {ignored[0]}: {cause._what}"
        )
    return cause


def without_a_birth(births: Births, symptom: Symptom) -> Cause:
    if births:
        return Cause(hint="several non-finite values met, and none was enough alone")
    if "exception" in symptom.reasons:
        hint = "a finite value is out of range, such as a scale that underflowed to 0: clamp it"
        return Cause(hint=hint, _what="a value check failed, with no NaN or Inf behind it")
    what = "overflows" if symptom.bar is None else f"exceeds {symptom.bar:.3g}"
    return Cause(hint=hints.NORM_OVERFLOW, _what=f"the gradient norm {what}, with no NaN or Inf")


def is_down_to(oddity: Oddity, replay: Replay) -> bool:
    """Whether the fault goes away with ordinary numbers in place of an input's largest floats."""
    guilty = dict(inputs(replay.call.arguments))[oddity.path]

    def tame(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor) or leaf is not guilty:
            return leaf
        tamed = torch.where(oddities.is_largest(leaf), leaf.detach().sign(), leaf.detach())
        return tamed.requires_grad_(leaf.requires_grad)

    return oddity.kind == LARGEST and replay.run(rebuild_batch(replay.call.arguments, tame)).births is None


def with_samples(cause: Cause, replay: Replay, birth: Birth | None, outcome: Outcome) -> Cause:
    arguments = replay.call.arguments

    def is_faulty(rows: Sequence[int]) -> bool:
        again = replay.run(with_rows(arguments, rows)).births
        return again is not None and (birth is None or birth in again)

    has_indices = any(not tensor.is_floating_point() for _, tensor in inputs(arguments))
    if outcome.saw_custom_code and has_indices and replay.call.device.type != "cpu":
        return cause  # what a custom kernel makes of other indices cannot be checked
    try:
        return replace(cause, samples=guilty_rows(row_count(arguments), is_faulty))
    except (Exception, Unsafe):  # the function does not take its rows in another order
        return replace(cause, samples=())


def in_records(cause: Cause, call: Call, loaders: Loaders, cuts: Collection[tuple[int, bool]] = ()) -> Cause:
    """A Trainer's collator may make more rows than it was given records."""
    if (trainer := call.trainer) is None or not cause.samples:
        return cause
    records = trainer.args.train_batch_size if trainer.model.training else trainer.args.eval_batch_size
    size = row_count(call.arguments)
    if (delivered := loaders.records_behind(size)) == {size}:  # though a cached loss may cut them in two
        return cause
    records = delivered.pop() if len(delivered) == 1 else records
    return replace(cause, samples=as_records(cause.samples, size, records, cuts))


def the_optimizer(setup: Setup, name: str) -> Cause:
    hint = "check the learning rate and eps, and for gradients that are exactly 0 or enormous"
    for group in (group for optimizer in setup.optimizers for group in optimizer.param_groups):
        if any(setup.names.get(id(p)) == name and p.dtype is torch.float16 for p in group["params"]):
            eps = group.get("eps")
            underflows = isinstance(eps, float) and eps < 3e-8
            hint = hints.EPS_UNDERFLOW if underflows else "float16 overflows above 65504: use bfloat16"
    what = f"an update made {name} or its optimizer state non-finite, from finite gradients"
    return replace(hints.about(name, what), phase="optimizer", hint=hint)
