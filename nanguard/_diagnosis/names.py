"""Finds the names that users give their records, such as an ``id`` field or a file name.

They are looked for in a batch, in its samples, and in what a dataset stores. No ``__getitem__`` of the user's
is called, since it may draw random numbers or change the dataset.
"""

from __future__ import annotations

import re
import zlib
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset

from nanguard._diagnosis._internals.loaders import is_hugging_face, row_in_table
from nanguard._diagnosis.collation import Sample, converted
from nanguard._diagnosis.loaded_batches import LoadedBatch
from nanguard._incident import is_file_name
from nanguard._torch.modules import is_a

Names = Sequence[str | int]
_RECORD = "sample|record|example|instance|row|image|img|video|clip|audio|utt|utterance|question|doc|file"
# The fields that name a record, the surest first. A "speaker_id" or a "class_id" may be shared by many.
_ID = re.compile(r"_*(id|uid|uuid|guid)s?_*|__key__")
_LIKELY = re.compile(rf"(({_RECORD})_?)?(id|key|name|path|idx|index)s?")
_PLACE = re.compile(r"\[\d+\](?!.*\[\d+\])")  # the last one in a path
_PROBES = 32  # records that are read to tell one dataset from another, and a name from a label


def _doubt(path: str, values: Names) -> int | None:
    """Rank a field by how likely it is to name the records, from 0 up. ``None`` says that it does not."""
    field = "".join(re.findall(r"[^\W\d]\w*", path)[-1:]).lower()
    if _ID.fullmatch(field):
        return 0
    if len(set(values)) < len(values):
        return None
    if all(map(is_file_name, values)):
        return 1
    if _LIKELY.fullmatch(field):
        return 2
    are_codes = all(isinstance(each, str) and re.fullmatch(r"\S*\d\S*", each) for each in values)
    return 3 if are_codes and (not field or field.endswith(("_id", "_ids"))) else None


def _choose(columns: Mapping[str, Names], size: int) -> Names:
    ranks = {path: _doubt(path, values) for path, values in columns.items() if len(values) == size}
    best = min(((rank, path) for path, rank in ranks.items() if rank is not None), default=None)
    return columns[best[1]] if best else ()


def names_of_rows(loaded: LoadedBatch, size: int) -> Names:
    """Return the name of each of a batch's ``size`` rows, or nothing if it holds none."""
    columns: dict[str, list[Any]] = {}
    for path, value in loaded.scalars:
        columns.setdefault(_PLACE.sub("", path), []).append(value)
    for each in loaded.fingerprints:
        if each.shape.numel() == size and not (each.values.is_floating_point() or each.values.is_complex()):
            columns[each.path] = each.values.flatten().tolist()
    return _choose(columns, size)


def names_of_samples(samples: Sequence[Sample]) -> Names:
    """Return the name of each sample, or nothing if they hold none."""
    columns: dict[str, list[Any]] = {}
    for path, value in (pair for each in samples for pair in each.scalars.items()):
        columns.setdefault(path, []).append(value)
    return _choose(columns, len(samples))


def _stored(store: Any, index: int) -> Any:
    """Return what a dataset holds for one record: an entry of each list, array or table of its length."""
    if type(store) in (list, tuple) or isinstance(store, np.ndarray | Tensor):
        return store[index]
    if is_hugging_face(store):
        return store.data.slice(row_in_table(store, index), 1).to_pylist()[0]
    if is_a(store, "DataFrame", "Series") and hasattr(store, "iloc"):
        return store.iloc[[index]].to_dict("records")[0] if store.ndim > 1 else store.iloc[index]
    if isinstance(store, Subset):
        return _stored(store.dataset, int(store.indices[index]))
    if isinstance(store, ConcatDataset):
        part = bisect_right(store.cumulative_sizes, index)
        return _stored(store.datasets[part], index - [0, *store.cumulative_sizes][part])
    if isinstance(store, TensorDataset):
        return [tensor[index] for tensor in store.tensors]
    return {
        name: _stored(each, index)
        for name, each in getattr(store, "__dict__", {}).items()
        if _length(each) == len(store) and each is not store
    }


def _length(value: Any) -> int | None:
    """Return the length of something that may hold an entry for each record."""
    if isinstance(value, np.ndarray | Tensor) or is_a(value, "DataFrame", "Series"):
        return next(iter(value.shape), None)
    is_store = isinstance(value, list | tuple | Dataset) or is_hugging_face(value)
    return len(value) if is_store and hasattr(value, "__len__") else None


def _probes(dataset: Any) -> range:
    return range(0, len(dataset), len(dataset) // _PROBES + 1)


def stored_names(dataset: Any, indices: Sequence[int]) -> Names:
    """Return the names that a dataset stores for some of its records, as ``ImageFolder`` does their files."""
    read = list(dict.fromkeys([*indices, *_probes(dataset)[::4]]))
    names = names_of_samples(converted([_stored(dataset, index) for index in read]))
    return [names[read.index(index)] for index in indices] if names else ()


def has_rows_of(table: Any, part: Any) -> bool:
    """Return whether a Hugging Face dataset holds the columns of another, by a few of their rows."""
    pairs = ((_stored(table, index), _stored(part, index)) for index in _probes(part)[::4])
    return all(repr(whole.get(name)) == repr(value) for whole, row in pairs for name, value in row.items())


def digest_of(dataset: Any) -> str:
    """Return a checksum that tells a dataset from others of its class and length, such as other folds.

    It is that of the first field that differs from record to record, so that labels and caches do not count.
    It is empty if there is none.
    """
    columns: dict[str, list[bytes]] = {}
    for sample in converted([_stored(dataset, index) for index in _probes(dataset)]):
        for path, value in (sample.fields | sample.scalars).items():
            columns.setdefault(path, []).append(np.asarray(value).tobytes())
    telling = (values for values in columns.values() if 2 * len(set(values)) > len(_probes(dataset)))
    return next((f"{zlib.crc32(b''.join(values)):08x}" for values in telling), "")
