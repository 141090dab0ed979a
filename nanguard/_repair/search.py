"""Finds the repair of data that would have prevented a bad step, among the batches that this rank loaded.

A cause names an input of a call, and a repair must name a field of the batch as its loader delivers it.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from torch import Tensor

from nanguard._diagnosis.batch import inputs
from nanguard._diagnosis.calls import Call
from nanguard._diagnosis.delivered import distinctive_inputs, field_of
from nanguard._diagnosis.indices import behind_subsets, holds
from nanguard._diagnosis.loaded_batches import Fingerprint, LoadedBatch, Loaders, RecentBatches
from nanguard._diagnosis.tensors import columns_in, has_nonfinite, rows_in
from nanguard._incident import Cause
from nanguard._repair.rows import dataset_name, elements_of_kinds
from nanguard._repair.state import KINDS, BadField, Repairs
from nanguard._torch.loaders import LoaderInfo

StepBatches = list[tuple[LoaderInfo, LoadedBatch]]


def batches_of_step(calls: Sequence[Call], loaders: Loaders) -> StepBatches:
    """Return the loaded batches that hold an input of the calls or, if none does, that came just before."""
    given = distinctive_inputs(calls)
    recent = [
        (loader, loaded)
        for loader, each in list(loaders.recent.items())
        if not each.is_for_evaluation
        for loaded in list(each.batches)
    ]
    return (
        [(loader, loaded) for loader, loaded in recent if any(holds(loaded, tensor) for tensor in given)]
        or [(loader, loaded) for loader, loaded in recent if loaded.is_in_step]
        or [(loader, loaded) for loader, loaded in recent if loaded.age < 2 and loaders.fed_step(loader)]
    )


def repair_of_data(cause: Cause, calls: Sequence[Call], batches: StepBatches, loaders: Loaders) -> Repairs:
    """Return the repair for a cause whose rows are proved guilty. It is empty if none would help."""
    held = (tensor for call in calls for path, tensor in inputs(call.arguments) if path == cause.input)
    guilty = next(filter(has_nonfinite, held), None)
    found = [
        (loader, each.path, tensor, _likeness(cause, guilty, each.path, tensor))
        for loader, loaded in batches
        for each in loaded.fingerprints
        if cause.phase == "input" and (tensor := _non_finite_values(loaded, each, guilty)) is not None
    ]
    best = max((likeness for *_, likeness in found), default=0)
    rules = [
        _rule(dataset_name(loader), path, tensor, loaders.recent[loader])
        for loader, path, tensor, likeness in found
        if likeness == best > 0
    ]
    # Fields that are alike cannot be told apart, and the NaN in one of them may be meant.
    if len({rule.path for rule in rules if rule}) == 1:
        return Repairs(fields=tuple(dict.fromkeys(filter(None, rules))))
    if guilty is not None or best:  # the NaN arose after the loader, and may not come with that record again
        return Repairs()
    for loader, loaded in batches if cause.indices else ():
        with suppress(TypeError):  # keys that are no indices
            indices = set(behind_subsets(loader.dataset, loaded.keys)[1])
            if isinstance(loaded.keys, list) and set(cause.indices) < indices:
                return Repairs(records={dataset_name(loader): frozenset(cause.indices)})
    return Repairs()


def _non_finite_values(loaded: LoadedBatch, field: Fingerprint, guilty: Tensor | None) -> Tensor | None:
    """Return a field's values if any is non-finite. Of a large one that is gone, a part may have to do."""
    if guilty is not None and holds(loaded, guilty, field.path):
        return guilty.detach().reshape(field.shape)
    tensor = field.values if (whole := field.whole()) is None else whole
    return tensor if has_nonfinite(tensor) else None


def _likeness(cause: Cause, guilty: Tensor | None, path: str, tensor: Tensor) -> int:
    """Return how sure it is that a non-finite field is the guilty input. 0 says that it is not."""
    if guilty is not None and tensor.data_ptr() == guilty.data_ptr():
        return 4
    if rows_in(~tensor.isfinite()) == cause.samples:
        return 3 if path == cause.input else 2
    is_a_part = guilty is not None and guilty.shape[1:] == tensor.shape[1:] and len(guilty) < len(tensor)
    return int(is_a_part or (guilty is None and path == cause.input))


def _rule(dataset: str, path: str, tensor: Tensor, recent: RecentBatches) -> BadField | None:
    """Return the rule that tells a field's bad values from those that are meant, or ``None`` if none does.

    Values are meant if the batches of clean steps had them too, or if every row has them, as in a mask.
    """
    field = field_of(path)
    clean = [
        each
        for loaded in recent.of_clean_steps()
        for each in loaded.fingerprints
        if field_of(each.path) == field and has_nonfinite(each.values)
    ]
    is_one_sample = sum(field_of(each.path) == field for each in recent.batches[-1].fingerprints) > 1

    def is_meant(kind: str) -> bool:
        is_in_every_row = len(rows_in(elements_of_kinds(tensor, [kind]))) == len(tensor) and not is_one_sample
        return is_in_every_row or any(elements_of_kinds(each.values, [kind]).any() for each in clean)

    kinds = tuple(kind for kind in KINDS if not is_meant(kind))
    if kinds and elements_of_kinds(tensor, kinds).any():
        return BadField(dataset, field, kinds)
    if not clean or any(each.stride > 1 for each in clean):  # whose columns were not all kept
        return None
    meant = {column for each in clean for column in columns_in(~each.values.isfinite())}
    columns = tuple(column for column in columns_in(~tensor.isfinite()) if column not in meant)
    return BadField(dataset, field, KINDS, columns) if columns else None
