"""Finds the repair of data that would have prevented a bad step, among the batches that this rank loaded.

A cause names an input of a call, and a repair must name a field of the batch as its loader delivers it.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from nanguard._diagnosis._internals.loaders import LoaderInfo
from nanguard._diagnosis.batch import inputs
from nanguard._diagnosis.calls import Call
from nanguard._diagnosis.delivered import field_of, inputs_of
from nanguard._diagnosis.indices import holds
from nanguard._diagnosis.loaded_batches import Fingerprint, LoadedBatch, Loaders, RecentBatches, StepBatch
from nanguard._diagnosis.tensors import columns_in, has_nonfinite, rows_in
from nanguard._extensions.repair.rows import bad_places, dataset_name, elements_of_kinds
from nanguard._extensions.repair.state import KINDS, BadField
from nanguard._incident import Cause


def training_batches(calls: Sequence[Call], loaders: Loaders) -> list[StepBatch]:
    """Return the batches that the step has used or, if none is certain, those that it may have."""
    batches = loaders.batches_of_step(inputs_of(calls))
    batches = [each for each in batches if not loaders.recent[each.loader].is_for_evaluation]
    return [each for each in batches if each.is_certain] or batches


def bad_fields(
    cause: Cause, calls: Sequence[Call], batches: Sequence[StepBatch], loaders: Loaders
) -> dict[LoaderInfo, BadField]:
    """Return the field that a non-finite input was delivered in, by loader, where a rule would help."""
    held = (tensor for call in calls for path, tensor in inputs(call.arguments) if path == cause.input)
    guilty = next(filter(has_nonfinite, held), None)
    found = [
        (loader, each.path, tensor, _likeness(cause, guilty, each.path, tensor))
        for loader, loaded, _ in batches
        for each in loaded.fingerprints
        if cause.phase == "input" and (tensor := _non_finite_values(loaded, each, guilty)) is not None
    ]
    best = max((likeness for *_, likeness in found), default=0)
    rules = [
        (loader, rule)
        for loader, path, tensor, likeness in found
        if likeness == best > 0
        and (rule := _rule(dataset_name(loader), path, tensor, loaders.recent[loader]))
    ]
    # Fields that are alike cannot be told apart, and the NaN in one of them may be meant.
    return dict(rules) if len({rule.path for _, rule in rules}) == 1 else {}


def count_rows(loaded: LoadedBatch, rule: BadField) -> tuple[int, int]:
    """Return how many of a batch's rows break a rule, and how many it has. A large one that is gone has 0."""
    fields = (each.whole() for each in loaded.fingerprints if field_of(each.path) == rule.path)
    found = [(bad_places(tensor, rule), len(tensor)) for tensor in fields if tensor is not None]
    if len(found) == 1:
        return len(found[0][0][0]) if found[0][0] else 0, found[0][1]
    return sum(bool(places) for places, _ in found), len(found)  # a tensor for each sample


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
