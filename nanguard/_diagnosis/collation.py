"""Finds the sample that each row was made of, behind a collate function that may pad, sort or drop.

Rows are compared with the samples' values. Samples that a worker collated never reached this process, so one
more worker reads them again.
"""

from __future__ import annotations

import multiprocessing
import operator
import os
import stat
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor
from torch.utils.data import DataLoader

from nanguard._diagnosis._internals.loaders import LoaderInfo
from nanguard._diagnosis.loaded_batches import LONGEST_NAME, LoadedBatch
from nanguard._tree import batch_leaves, rebuild_batch

Array = np.ndarray[Any, Any]
Fields = dict[str, Array]  # a sample's numbers, by path
Places = dict[int, set[int]]  # for each row, the positions of the rows or samples that match it
_LONGEST_FETCH = 60  # seconds
_MOST_COMPARISONS = 1 << 16
_PROBES = 16  # elements that are compared first, as most arrays differ
_DESCRIPTORS = "/proc/self/fd"


class Sample(NamedTuple):
    """What is needed of a sample. It leaves a worker by value, and takes no shared memory.

    Attributes:
        fields: The arrays that can identify it.
        scalars: Its integers and short strings by path, among which its name may be.
    """

    fields: Fields
    scalars: dict[str, str | int]


def is_one_to_one(places: Places) -> bool:
    """Return whether every row has a match, and there are at least as many matches as rows."""
    return all(places.values()) and len(set().union(*places.values())) >= len(places)


def united(found: Iterable[Places]) -> Places:
    """Merge several sets of matches for the same rows. Empty ones are left out."""
    every = list(filter(None, found))
    return {row: set().union(*(each[row] for each in every)) for row in every[0]} if every else {}


def samples_of(loader: LoaderInfo, loaded: LoadedBatch, may_fetch: bool) -> list[Fields]:
    """Return the samples that a batch was collated from, or none if they cannot be had safely.

    They are read again in a worker and not here, since reading may draw random numbers or change the dataset.
    A forked worker needs ``/proc`` to get files of its own, and is not started without it.
    """
    if loaded.samples is not None:
        loaded.samples = converted(loaded.samples)
        return fields_of(loaded.samples)
    forks = (loader.multiprocessing_context or multiprocessing).get_start_method() == "fork"
    if not may_fetch or loaded.keys is None or (forks and not os.path.isdir(_DESCRIPTORS)):
        return []
    again = DataLoader(
        loader.dataset,
        batch_sampler=[loaded.keys],
        num_workers=1,
        collate_fn=converted,
        timeout=_LONGEST_FETCH,
        worker_init_fn=partial(_start_worker, _open_descriptors() if forks else {}, loader.worker_init_fn),
        multiprocessing_context=loader.multiprocessing_context,
        generator=torch.Generator(),
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about forking, which the loader's own workers have given
        (loaded.samples,) = again
    return fields_of(loaded.samples or [])


def _open_descriptors() -> dict[int, os.stat_result]:
    """Return this process's open file descriptors, other than standard output and error."""
    found = {}
    for descriptor in set(map(int, os.listdir(_DESCRIPTORS))) - {1, 2}:
        with suppress(OSError):  # closed since, as the listing's own is
            found[descriptor] = os.fstat(descriptor)
    return found


def _start_worker(
    inherited: Mapping[int, os.stat_result], users_init: Callable[[int], None] | None, worker_id: int
) -> None:
    """Cut the extra worker off from the files and connections that training is using.

    A forked process shares each open file's offset, and each socket and pipe, with its parent and with the
    loader's own workers. If it read a sample through one, it would move their next read or take their
    reply. So each file is opened anew, read-only, under the same descriptor, and all else leads to the null
    device. A dataset that needs an inherited connection then fails here, which costs only the indices. The
    pipes of this worker's own queues were made after ``inherited`` was listed, and stay as they are.
    """
    for descriptor, status in inherited.items():
        try:
            is_same = os.path.samestat(status, os.fstat(descriptor))
        except OSError:
            continue
        if not is_same or stat.S_ISCHR(status.st_mode) or stat.S_ISDIR(status.st_mode):
            continue
        is_readable = os.lstat(f"{_DESCRIPTORS}/{descriptor}").st_mode & stat.S_IRUSR  # as it was opened
        private = os.open(os.devnull, os.O_RDWR)
        if stat.S_ISREG(status.st_mode) and is_readable:
            with suppress(OSError), open(f"{_DESCRIPTORS}/{descriptor}", "rb", buffering=0) as file:
                file.seek(os.lseek(descriptor, 0, os.SEEK_CUR))
                os.dup2(file.fileno(), private)
        os.dup2(private, descriptor)
        os.close(private)
    if users_init is not None:
        users_init(worker_id)


def _is_numbers(value: Any) -> bool:
    """Return whether a value is a number, or nested lists of numbers."""
    if isinstance(value, list | tuple):
        return bool(value) and len(set(map(type, value))) == 1 and _is_numbers(value[0])
    return isinstance(value, Number)


def _array(tensor: Tensor) -> Array:
    return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).numpy(force=True)


def _as_array(leaf: Any) -> Any:
    """Return a leaf of a sample as a numpy array, or ``None`` if it cannot be one."""
    with suppress(ValueError, TypeError):  # ragged, or sparse
        if isinstance(leaf, Tensor):
            return _array(leaf)
        if _is_numbers(leaf):
            return np.asarray(leaf)
    return leaf if isinstance(leaf, np.ndarray) else None


def _tells_apart(leaf: Any) -> bool:
    """Return whether a field can identify its sample. A mask of ones would fit any row of its length."""
    if not isinstance(leaf, np.ndarray) or leaf.dtype.kind not in "fiub" or not leaf.size:
        return False
    return leaf.dtype.kind == "f" or leaf.size == 1 or bool(leaf.min() != leaf.max())


def _converted(sample: Any) -> Sample:
    fields: Fields = {}
    scalars: dict[str, str | int] = {}
    as_arrays = rebuild_batch(
        sample, lambda x: x if isinstance(x, str | os.PathLike) else _as_array(x), _is_numbers
    )
    for path, leaf in batch_leaves(as_arrays, ""):
        if _tells_apart(leaf):
            fields[path] = leaf
            scalars |= {path: leaf.item()} if leaf.size == 1 and leaf.dtype.kind in "iu" else {}
        elif isinstance(leaf, str | os.PathLike) and len(str(leaf)) <= LONGEST_NAME:
            scalars[path] = str(leaf)
    return Sample(fields, scalars)


def converted(samples: Sequence[Any]) -> list[Sample]:
    return [each if isinstance(each, Sample) else _converted(each) for each in samples]


def fields_of(samples: Sequence[Any]) -> list[Fields]:
    return [each.fields for each in converted(samples)]


def nonfinite(samples: Sequence[Fields]) -> list[int]:
    """Return the samples that hold a NaN or an Inf."""
    return [at for at, each in enumerate(samples) if not all(np.isfinite(x).all() for x in each.values())]


def places(tensor: Tensor, rows_to_match: Sequence[int], samples: Sequence[Fields]) -> Places:
    """Match rows of a tensor to samples. The result is empty unless one field accounts for all the rows."""
    if len(rows_to_match) * len(samples) > _MOST_COMPARISONS:
        return {}
    rows = {number: _array(tensor[number]) for number in rows_to_match}

    def by_field(path: str, fits: Callable[[Array, Array], bool]) -> Places:
        held = {at: each[path] for at, each in enumerate(samples) if path in each}
        cast = {at: _as_type_of(tensor, each) for at, each in held.items()}
        found: Places = {}
        for number, row in rows.items():
            found[number] = {at for at, field in cast.items() if fits(row, field)}
            if not found[number]:
                return {}
        return found if is_one_to_one(found) else {}

    paths = {path for sample in samples for path in sample}
    by_ends = united(by_field(path, _is_made_of) for path in paths)  # which fewer samples fit by accident
    return by_ends or united(by_field(path, _is_cropped_from) for path in paths)


def _as_type_of(tensor: Tensor, field: Array) -> Array:
    """Round a sample's field as a collate function would have, to make this tensor of it."""
    if tensor.dtype is not torch.bfloat16 and field.dtype == _array(tensor[:0]).dtype:
        return field
    return _array(torch.tensor(np.array(field), device="cpu").to(tensor.dtype))


def holding(tensor: Tensor, samples: Sequence[Fields]) -> set[int]:
    """Return the samples that have a field equal to the whole tensor."""
    whole = _array(tensor)

    def is_equal(field: Array) -> bool:
        return field.shape == whole.shape and _are_equal(field.astype(whole.dtype), whole)

    return {at for at, fields in enumerate(samples) if any(map(is_equal, fields.values()))}


def joined_in(rows: Tensor, samples: Sequence[Fields]) -> list[int]:
    """Return the samples whose every sequence, such as a prompt or an answer, is part of one of the rows."""
    if rows.ndim != 2:
        return []
    whole = _array(rows)

    def is_inside(fields: Fields) -> bool:
        parts = [each for each in fields.values() if each.ndim == 1]
        return bool(parts) and all(
            len(part) <= whole.shape[1]
            and (sliding_window_view(whole, len(part), axis=1) == part).all(2).any()
            for part in parts
        )

    return [at for at, fields in enumerate(samples) if is_inside(fields)]


def _is_made_of(row: Array, field: Array) -> bool:
    """Return whether the row is the field, perhaps cut short or padded with one value, at either end."""
    if row.size == field.size and _are_equal(row, field.reshape(row.shape)):
        return True
    if row.ndim != field.ndim or row.shape == field.shape:
        return False
    shared = list(map(min, row.shape, field.shape))
    corners = tuple(slice(n) for n in shared), tuple(slice(-n, None) for n in shared)
    for corner in corners:
        if any(_are_equal(row[corner], field[part]) for part in corners):
            is_padding = np.ones(row.shape, bool)
            is_padding[corner] = False
            if len(np.unique(row[is_padding])) <= 1:
                return True
    return False


def _is_cropped_from(row: Array, field: Array) -> bool:
    """Return whether the row, without what may be padding around it, is found anywhere in the field."""
    row, field = row.squeeze(), field.squeeze()
    if row.ndim != field.ndim or not row.ndim:
        return False
    inside = np.nonzero(~(_equal(row, row.flat[0]) | _equal(row, row.flat[-1])))
    if len(inside[0]) > 1:
        row = row[tuple(slice(each.min(), each.max() + 1) for each in inside)]
    if any(map(operator.gt, row.shape, field.shape)):
        return False
    windows: Any = sliding_window_view(field, row.shape)
    first, *others = (np.unravel_index(at, row.shape) for at in range(0, row.size, row.size // _PROBES | 1))
    starts = np.argwhere(_equal(windows[(..., *first)], row[first]))
    for at in others:
        starts = starts[_equal(field[tuple((starts + at).T)], row[at])]
    return any(_are_equal(windows[tuple(start)], row) for start in starts[:_PROBES])


def _equal(values: Array, value: Any) -> Any:
    return values == value if value == value else np.isnan(values)


def _are_equal(first: Array, second: Array) -> bool:
    """Compare two arrays, with NaN equal to NaN."""
    few = slice(None, None, first.size // _PROBES | 1)
    pairs = (first.flat[few], second.flat[few]), (first, second)
    return all(np.array_equal(one, other, equal_nan=True) for one, other in pairs)
