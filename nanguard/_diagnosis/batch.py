"""Reads a batch: its tensors and rows, the anomalies in it, and which of its rows are guilty.

A batch is the arguments of a call, with tensors and numpy arrays nested in tuples, lists, mappings and plain
objects.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from nanguard import _tree
from nanguard._core.kernels import count, local
from nanguard._diagnosis import hints
from nanguard._diagnosis.tensors import has_nonfinite, has_plain_rows, rows_in
from nanguard._diagnosis.trace.provenance import Source
from nanguard._incident import Cause, kinds, listed

if TYPE_CHECKING:
    from nanguard._diagnosis.calls import Call

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_LEAVES = (Tensor, np.ndarray)

NON_FINITE, LARGEST, IGNORED = "non-finite", "largest", "ignored"
_IGNORE_INDEX = -100
_MOST_INDICES = 4
_OUTLIER = 30  # times the largest value of the median row
_MOST_FIELDS = 3  # a list of up to this many tensors may be a batch's fields, such as inputs and targets

_MOST_ROWS = 8


@dataclass
class TapeInputs:
    """The one argument of a call that was made from a tape.

    Attributes:
        forward: The ``(args, kwargs)`` of its first forward.
        others: The other tensors of the batch, such as the targets, each by the name that messages use.
    """

    forward: Arguments
    others: dict[str, Tensor]


def named_tensors(value: Any, path: str | None = "") -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor in a value with its path. A numpy array comes as a tensor that shares its memory."""
    for place, leaf in _tree.batch_leaves(value, path):
        if isinstance(leaf, Tensor):
            yield place, leaf
        elif isinstance(leaf, np.ndarray):  # noqa: SIM102
            if leaf.dtype.kind in "fiub" and leaf.flags.writeable and min(leaf.strides, default=0) >= 0:
                yield place, torch.from_numpy(leaf)


def inputs(arguments: Arguments) -> list[tuple[str, Tensor]]:
    """Return the tensors among a call's arguments, each with the path by which messages name it.

    If only one argument holds rows, its path is ``batch``. Otherwise they are ``batch[0]``,
    ``batch['labels']`` and so on.
    """
    args, kwargs = arguments
    if args and isinstance(taped := args[0], TapeInputs):
        return [*inputs(taped.forward), *taped.others.items()]
    given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
    with_rows = [key for key, value in given.items() if any(leaf.ndim for _, leaf in named_tensors(value))]
    with_rows = with_rows or list(given)
    found: list[tuple[str, Tensor]] = []
    for key, value in given.items():
        is_the_batch = with_rows == [key] and (isinstance(key, int) or not isinstance(value, Tensor))
        found += named_tensors(value, "batch" if is_the_batch else f"batch[{key!r}]")
    return found


def _is_list_of_alike(value: Any) -> bool:
    """Return whether a value lists tensors of one kind, or dicts of tensors with the same keys."""
    if type(value) not in (list, tuple) or len(value) < 2:
        return False
    if all(isinstance(each, Tensor) for each in value):
        return len({(each.ndim, each.dtype) for each in value}) == 1
    are_dicts = all(isinstance(each, Mapping) and each.keys() == value[0].keys() for each in value)
    return are_dicts and next(named_tensors(value[0]), None) is not None


def sample_lists(arguments: Arguments) -> list[Sequence[Any]]:
    """Return the lists that have one entry for each sample, as detection models take images and labels.

    A list may as well hold several tensors that each have all the rows, such as two views of a batch. So
    lists count only if the leading dimensions leave no other reading.
    """
    lists: list[Sequence[Any]] = []
    sizes: list[int] = []

    def visit(leaf: Any) -> Any:
        if _is_list_of_alike(leaf):
            lists.append(leaf)
        elif isinstance(leaf, _LEAVES) and leaf.ndim and not getattr(leaf, "is_nested", False):
            sizes.append(len(leaf))
        return leaf

    args, kwargs = arguments
    if args and isinstance(args[0], TapeInputs):
        args, kwargs = args[0].forward
    for value in (*args, *kwargs.values()):
        _tree.rebuild_batch(value, visit, _is_list_of_alike)
    if len(set(map(len, lists))) != 1:
        return []
    inner = {len(leaf) for _, leaf in named_tensors(lists, None) if leaf.ndim and not leaf.is_nested}
    if sizes:
        return (
            lists if Counter(sizes).most_common(1)[0][0] == len(lists[0]) and inner != {len(lists[0])} else []
        )
    return lists if len(inner) > 1 and (len(lists) > 1 or len(lists[0]) > _MOST_FIELDS) else []


def row_count(arguments: Arguments) -> int:
    """Return the number of samples: the leading dimension that most tensors share, or 0 if that is none."""
    if lists := sample_lists(arguments):
        return len(lists[0])
    tensors = [local(leaf) for _, leaf in inputs(arguments) if leaf.ndim and not leaf.is_nested]
    sizes = Counter(map(len, tensors))
    size = sizes.most_common(1)[0][0] if sizes else 0
    integers = (tensor for tensor in tensors if tensor.dtype in (torch.int32, torch.int64) and tensor.numel())
    return 0 if len(sizes) > 1 and any(_packs(tensor.cpu(), size, sizes) for tensor in integers) else size


def _packs(index: Tensor, size: int, sizes: Collection[int]) -> bool:
    """Return whether an integer tensor shows the rows to be nodes, edges or tokens, and not samples.

    Batches of graphs and packed sequences carry such a tensor: an edge list, lengths or offsets, or the
    number of the sample that each row belongs to.
    """
    if index.ndim > 1:
        return index.ndim == 2 and len(index) == 2 and size != 2  # the ends of each edge
    if len(index) != size:  # lengths, or offsets
        return len(index) < size and size in (int(index.sum()), int(index[-1]))
    owners = int(index[-1]) + 1
    is_ordered = int(index[0]) == 0 and bool((index.diff() >= 0).all())
    return is_ordered and owners < size and (owners in sizes or (owners + 1) in sizes)


def with_rows(arguments: Arguments, rows: Sequence[int], size: int = 0) -> Arguments:
    """Return a batch made of the given rows of this one. Give this one's ``size`` if they are fewer."""
    size, index = size or len(rows), list(rows)
    by_sample = set(map(id, sample_lists(arguments)))

    def pick(leaf: Any) -> Any:
        if isinstance(leaf, list | tuple):
            return type(leaf)(leaf[row] for row in rows)
        if not isinstance(leaf, _LEAVES) or not leaf.ndim or len(leaf) != size:
            return leaf
        return (
            leaf.detach()[index].requires_grad_(leaf.requires_grad)
            if isinstance(leaf, Tensor)
            else leaf[index]
        )

    def is_per_row(items: Any) -> bool:
        is_names = type(items) is tuple and set(map(type, items)) == {str}  # as default_collate makes them
        is_list = (isinstance(items, list) or is_names) and len(items) == size
        return id(items) in by_sample or (is_list and set(map(type, items)) <= _tree.SCALARS)

    changed: Arguments = _tree.rebuild_batch(arguments, pick, is_per_row)
    return changed


@dataclass(frozen=True)
class BatchAnomaly:
    """Something about one input that may explain a fault without any replay.

    Attributes:
        kind: ``NON_FINITE``, ``LARGEST`` (it holds the largest float) or ``IGNORED`` (every label is -100).
        path: Which input it is, as ``inputs`` names it.
    """

    kind: str
    path: str


def is_largest(tensor: Tensor) -> Tensor:
    """Return where a tensor holds the largest float, which is what ``nan_to_num`` makes of an Inf.

    In a float64 tensor float32's largest counts too, as it may have been converted afterwards.
    """
    narrowest = torch.float32 if tensor.dtype is torch.float64 else tensor.dtype
    size = tensor.detach().abs()
    return (size == torch.finfo(tensor.dtype).max) | (size == torch.finfo(narrowest).max)


def _anomaly_kind(path: str, tensor: Tensor) -> str | None:
    """Return the kind of anomaly that an input has, if any. A mask may hold the largest float."""
    if has_nonfinite(tensor):
        return NON_FINITE
    if tensor.layout is not torch.strided or tensor.is_nested or not tensor.numel():
        return None
    if tensor.is_floating_point() and tensor.element_size() > 1:
        extremes = torch.stack(tensor.detach().aminmax())
        return LARGEST if "mask" not in path and is_largest(extremes).any() else None
    if tensor.dtype in (torch.int32, torch.int64) and tensor.ndim:
        predicted = tensor[:, 1:] if tensor.ndim == 2 and tensor.shape[1] > 1 else tensor  # a causal shift
        return IGNORED if (predicted == _IGNORE_INDEX).all() else None
    return None


def find_anomalies(calls: Iterable[Call]) -> dict[BatchAnomaly, Call]:
    """Return the anomalies in the calls' inputs, each with the first call that has it."""
    found: dict[BatchAnomaly, Call] = {}
    for call in calls:
        for path, tensor in inputs(call.arguments):
            if kind := _anomaly_kind(path, local(tensor)):
                found.setdefault(BatchAnomaly(kind, path), call)
    return found


def sample_holding(arguments: Arguments, tensor: Tensor) -> tuple[int, ...]:
    """Return the place of the sample that a tensor belongs to, if it is in one of the ``sample_lists``."""
    samples = (pair for each in sample_lists(arguments) for pair in enumerate(each))
    return tuple(
        {at for at, sample in samples if any(leaf is tensor for _, leaf in named_tensors(sample, None))}
    )


def describe_anomaly(anomaly: BatchAnomaly, call: Call) -> Cause:
    """Return the cause that blames an anomaly, with its rows and its first few elements."""
    path = anomaly.path
    if anomaly.kind == IGNORED:
        what = f"every label is ignored in {path}"
        return hints.known(what, phase="input", input=path, hint=hints.NO_LABELS, _kind="no labels")
    tensor = local(dict(inputs(call.arguments))[path])
    if anomaly.kind == LARGEST:
        cause = hints.known(f"{path} holds the largest float", phase="input", input=path, hint=hints.LARGEST)
    else:
        cause = hints.describe(Source("input", input=path, kinds=kinds(count(tensor))))
    if tensor.layout is not torch.strided or not tensor.ndim:
        return cause
    is_anomalous = is_largest(tensor) if anomaly.kind == LARGEST else ~tensor.isfinite()
    in_list = sample_holding(call.arguments, dict(inputs(call.arguments))[path])
    has_rows = not in_list and len(is_anomalous) == row_count(call.arguments)
    rows = rows_in(is_anomalous) if has_rows else ()
    places = is_anomalous.nonzero()
    more = f" and {len(places) - _MOST_INDICES} more" if len(places) > _MOST_INDICES else ""
    at = listed(places[:_MOST_INDICES].tolist()) + more
    return replace(cause, samples=in_list or rows, _what=f"{cause._what} at {at}")


def describe_outlier(call: Call) -> Cause | None:
    """Return the cause that blames the rows of an input whose values dwarf those of its other rows."""
    size = row_count(call.arguments)
    for path, tensor in inputs(call.arguments) if size > 2 else ():
        is_matrix = has_plain_rows(tensor) and tensor.is_floating_point() and tensor.ndim > 1
        if is_matrix and len(tensor := local(tensor).detach()) == size and tensor.numel():
            values = tensor.reshape(size, -1).float().nan_to_num(0, 0, 0).cpu()
            largest = values.abs().amax(1)
            if rows := rows_in(largest > _OUTLIER * largest.median().clamp(min=1)):
                extreme = values.flatten()[values.abs().argmax()]
                what = f"{path} holds {extreme:.4g}, where most rows stay within {largest.median():.3g}"
                return hints.known(what, phase="input", input=path, samples=rows, hint=hints.OUTLIER)
    return None


def as_records(
    rows: Sequence[int], size: int, records: int, halvings: Collection[tuple[int, bool]]
) -> tuple[int, ...]:
    """Convert rows of a batch of ``size`` rows and at most ``records`` records to places among those.

    A collator may make two rows of each record, as for preference pairs. The step then cuts its rows in two,
    and ``halvings`` shows how. The result is empty if the records cannot be told.
    """
    ways = [row_by_row for length, row_by_row in halvings if length == size]
    if size <= records:
        return () if ways else tuple(rows)  # it may be a short batch of pairs
    if len(ways) != 1 or size > 2 * records:
        return ()
    return tuple(sorted({row // 2 if ways[0] else row % (size // 2) for row in rows}))


def guilty_rows(size: int, is_faulty: Callable[[Sequence[int]], bool]) -> tuple[int, ...]:
    """Find by bisection the rows that each cause the fault. None are found if it takes the whole batch.

    ``is_faulty`` is given the rows to build a batch from, and must be true of ``range(size)``. Every trial
    batch keeps the size of the real one, and the rows on trial keep their places. Dropout then draws for them
    what it drew before, and BatchNorm never sees a batch of one.
    """

    def trial(suspects: Sequence[int], innocents: Sequence[int]) -> bool:
        kept, filler = set(suspects), cycle(innocents or suspects)
        return is_faulty([row if row in kept else next(filler) for row in range(size)])

    guilty: list[int] = []
    innocents: list[int] = []
    remaining = list(range(size))
    while len(remaining) > 1 and len(guilty) < _MOST_ROWS:
        suspects = remaining
        while len(suspects) > 1:
            first, second = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
            if trial(first, innocents):
                suspects = first
            else:
                suspects = second
                innocents = sorted({*innocents, *first})
        row = suspects[0]
        remaining = [other for other in remaining if other != row]
        if not trial([row], innocents):
            return ()
        guilty.append(row)
        if not trial(remaining, []):
            return tuple(sorted(guilty))
        if guilty == [0] and all(trial([other], []) for other in {1, size // 2, size - 1}):
            return ()
    return ()
