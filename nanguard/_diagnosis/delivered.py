"""Looks for a fault in the whole batch that a loader delivered, and not only in what the model was given.

A label never reaches the model, and an input may reach it only through a frozen encoder. A delivered batch is
blamed only if it is known to be the step's, and if clean steps had no non-finite value in the same field.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from nanguard._diagnosis import hints
from nanguard._diagnosis.batch import (
    NON_FINITE,
    Arguments,
    BatchAnomaly,
    TapeInputs,
    describe_anomaly,
    inputs,
)
from nanguard._diagnosis.calls import Call
from nanguard._diagnosis.indices import holds, with_indices
from nanguard._diagnosis.loaded_batches import LoadedBatch, Loaders, RecentBatches
from nanguard._diagnosis.tensors import has_nonfinite, is_additive_mask, is_distinctive, rows_in
from nanguard._incident import Cause

_PLACE_IN_A_LIST = re.compile(r"\[\d+\](?=[\[.])|(?<=\])\[\d+\]")  # such as a sample's, among a list of dicts


def with_delivered_batch(cause: Cause | None, calls: Sequence[Call], loaders: Loaders) -> Cause | None:
    """Return a better cause than an unknown one, or than a non-finite input that has no dataset index."""
    is_known = cause is not None and hints.is_known(cause)
    if cause is not None and is_known and (cause.phase != "input" or hints.kind_of(cause) != "found"):
        return cause
    try:
        guilty = [call for call in calls if call.is_guilty]
        if cause is not None and is_known and guilty:
            return _behind_the_input(cause, guilty[0], loaders)
        found = [] if is_known else list(_suspects(calls, loaders))
        if len({field_of(path) for _, path in found}) == 1:  # of two fields, the NaN in one may be meant
            first, *others = (_blame(*each, loaders) for each in found)
            note = "judged from the batch that the loader delivered"
            return hints.with_note(replace(first, _more=tuple(others)), note)
    except Exception:  # it costs the improvement, and not the cause
        return cause
    return cause


def has_suspect(calls: Sequence[Call], loaders: Loaders) -> bool:
    """Return whether the calls' batches were delivered with a non-finite value that is not usual."""
    return any(_suspects(calls, loaders))


def _behind_the_input(cause: Cause, call: Call, loaders: Loaders) -> Cause:
    """Trace a non-finite input back to the delivered field that it is, or that it was computed from."""
    given = dict(inputs(call.arguments)).get(cause.input or "")
    taped = call.arguments[0][0].others if call.forwards else {}
    if given is None or not loaders.recent or (cause.indices and cause.input not in taped):
        return cause
    found = list(_suspects([call], loaders, cause.samples)) if has_nonfinite(given) else []
    if same := [(loaded, path) for loaded, path in found if holds(loaded, given, path)]:
        return _blame(*same[-1], loaders) if cause.input in taped else cause
    if len(found) != 1 or cause.indices:
        return cause
    blamed = _blame(*found[0], loaders)
    if not (blamed.samples and set(blamed.samples) <= set(cause.samples or blamed.samples)):
        return cause
    return replace(blamed, _what=f"{blamed._what}, as the loader delivered it, and then {cause._what}")


def _bad_fields(loaded: LoadedBatch) -> dict[str, Tensor]:
    """Return the non-finite tensors of a batch by path. Of a large one that is gone, a part has to do."""
    held = ((each.path, each.whole(), each.values) for each in loaded.fingerprints)
    fields = {path: part if whole is None else whole for path, whole, part in held}
    return {
        path: tensor
        for path, tensor in fields.items()
        if has_nonfinite(tensor) and not is_additive_mask(path, tensor)
    }


def _suspects(
    calls: Sequence[Call], loaders: Loaders, rows: tuple[int, ...] = ()
) -> Iterator[tuple[LoadedBatch, str]]:
    """Yield each batch of the step that has an unusual non-finite field, with the path of the first.

    One that is not certain to be the step's counts only if it is non-finite in exactly the guilty ``rows``.
    """
    if not any(
        _bad_fields(each) for recent in list(loaders.recent.values()) for each in list(recent.batches)
    ):
        return
    batches = loaders.batches_of_step(inputs_of(calls))
    for loader, loaded, is_certain in batches:
        # Of batches that are alike, as in each epoch over a small dataset, the latest stands for all.
        latest = [each.loaded for each in batches if each.loader is loader][-len(calls) :]
        if is_certain and not loaded.is_in_step and loaded not in latest:
            continue
        bad = _bad_fields(loaded)
        padded = _padded(loaders.recent[loader], loaded) if bad else set()
        paths = [path for path in bad if field_of(path) not in padded]
        if paths := [path for path in paths if is_certain or rows_in(~bad[path].isfinite()) == rows]:
            yield loaded, paths[0]


def inputs_of(calls: Sequence[Call]) -> Callable[[LoadedBatch], set[int]]:
    """Return a function that tells which of the calls' inputs a batch holds whole. A mask of ones is none."""
    given = [tensor for call in calls for _, tensor in inputs(call.arguments) if is_distinctive(tensor)]
    return lambda loaded: {number for number, tensor in enumerate(given) if holds(loaded, tensor)}


def field_of(path: str) -> str:
    """Return a path without the sample's place in it, for a batch that lists its samples."""
    return _PLACE_IN_A_LIST.sub("[]", path)


def _padded(recent: RecentBatches, suspect: LoadedBatch) -> set[str]:
    """Return the fields in which the batches of clean steps were non-finite too."""
    for loaded in recent.of_clean_steps():
        if loaded is not suspect:
            recent.padded.update(map(field_of, _bad_fields(loaded)))
    return recent.padded


def _blame(loaded: LoadedBatch, path: str, loaders: Loaders) -> Cause:
    """Return the cause that blames one field of a delivered batch, with its rows and dataset indices."""
    fingerprint = next(each for each in loaded.fingerprints if each.path == path)
    if (tensor := fingerprint.whole()) is None:
        return hints.known(f"a NaN or an Inf in {path}", phase="input", input=path)
    arguments: Arguments = (TapeInputs(((), {}), {path: tensor}),), {}
    call = Call(has_nonfinite, arguments, torch.device("cpu"), watched=False, clone=False, streams=())
    cause = describe_anomaly(BatchAnomaly(NON_FINITE, path), call)
    is_one_sample = (
        field_of(path) != path and sum(field_of(e.path) == field_of(path) for e in loaded.fingerprints) > 1
    )
    has_rows = not is_one_sample and (not isinstance(loaded.keys, list) or len(tensor) <= len(loaded.keys))
    cause = hints.with_input_details(cause, tensor) if has_rows else replace(cause, samples=())
    return with_indices(cause, call, loaders)
