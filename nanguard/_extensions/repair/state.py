"""The repairs that a run has made, and the form in which checkpoints store them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

KINDS = ("NaN", "+Inf", "-Inf")


@dataclass(frozen=True)
class BadField:
    """A field of a dataset's batches whose non-finite rows are replaced.

    Attributes:
        dataset: The dataset's name, as ``rows.dataset_name`` gives it.
        path: The field's path in a batch, as ``field_of`` gives it.
        kinds: The values that make a row bad. The others are meant, as clean steps had them too.
        columns: The only columns that are looked at, where other columns hold such values on purpose.
    """

    dataset: str
    path: str
    kinds: tuple[str, ...] = KINDS
    columns: tuple[int, ...] = ()


@dataclass(frozen=True)
class Repairs:
    """Some repairs. Those of a run are equal on all ranks.

    They name datasets by class and length, which many may share. So a field or a record that is listed here
    is replaced only where this rank has also seen the proof, which ``RowReplacer`` keeps.

    Attributes:
        fields: The fields whose non-finite rows are replaced.
        records: The dataset indices of the harmful records, by dataset name.
        float32_modules: The names of the modules that run in float32 under autocast.
    """

    fields: tuple[BadField, ...] = ()
    records: Mapping[str, frozenset[int]] = field(default_factory=dict)
    float32_modules: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.fields or self.records or self.float32_modules)

    def __or__(self, other: Repairs) -> Repairs:
        records = dict(self.records)
        for name, indices in other.records.items():
            records[name] = indices | records.get(name, frozenset())
        return Repairs(
            tuple(dict.fromkeys(self.fields + other.fields)),
            records,
            tuple(dict.fromkeys(self.float32_modules + other.float32_modules)),
        )

    def __sub__(self, other: Repairs) -> Repairs:
        records = {name: each - other.records.get(name, frozenset()) for name, each in self.records.items()}
        return Repairs(
            tuple(each for each in self.fields if each not in other.fields),
            {name: indices for name, indices in records.items() if indices},
            tuple(name for name in self.float32_modules if name not in other.float32_modules),
        )

    def state_dict(self) -> dict[str, Any]:
        return {
            "fields": [
                vars(each) | {"kinds": list(each.kinds), "columns": list(each.columns)}
                for each in self.fields
            ],
            "records": {name: sorted(indices) for name, indices in self.records.items()},
            "float32_modules": list(self.float32_modules),
        }

    @staticmethod
    def of(state: Mapping[str, Any]) -> Repairs:
        fields = tuple(
            BadField(
                str(each["dataset"]),
                str(each["path"]),
                tuple(each["kinds"]),
                tuple(map(int, each["columns"])),
            )
            for each in state["fields"]
        )
        if not all(each.kinds and set(each.kinds) <= set(KINDS) for each in fields):
            raise ValueError(f"the kinds of a repaired field must be among {KINDS}")
        records = {str(name): frozenset(map(int, indices)) for name, indices in state["records"].items()}
        return Repairs(fields, records, tuple(map(str, state["float32_modules"])))
