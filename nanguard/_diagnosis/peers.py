"""Stands in for the other ranks, which take no part in a replay, and tracks what rests on the pretence.

A gathered metric does not reach the loss, so the replay holds. A gathered feature does, and it does not.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from nanguard._diagnosis.lineage import key_of, storage_of
from nanguard._diagnosis.unsafe import Unsafe
from nanguard._tree import tensors_in

_ARITHMETIC = frozenset({"mul", "div", "add", "sub", "rsub", "pow", "full", "fill", "scalar_tensor"})


class Peers:
    def __init__(self) -> None:
        self._made_up: dict[int | None, StorageWeakRef] = {}  # weak, so that no address is used again
        self._in_python = False  # a made-up value was read, and any number may stem from it

    def stand_ins(self) -> dict[str, Callable[..., None]]:
        """For functions of ``torch.distributed``. They act as if every rank held what this one does."""

        def finish(result: Any, options: dict[str, Any]) -> None:
            if options.get("async_op"):
                raise Unsafe("the step runs a collective")
            self._mark(tensors_in(result))

        def in_place(tensor: Tensor, *_: Any, **options: Any) -> None:
            finish(tensor, options)

        def all_gather(tensor_list: list[Tensor], tensor: Tensor, *_: Any, **options: Any) -> None:
            for part in tensor_list:
                part.detach().copy_(tensor.detach()) if part.shape == tensor.shape else part.detach().zero_()
            finish(tensor_list, options)

        def into_one(output_tensor: Tensor, input_tensor: Tensor, *_: Any, **options: Any) -> None:
            output_tensor.detach().view(-1, input_tensor.numel()).copy_(input_tensor.detach().flatten())
            finish(output_tensor, options)

        def objects(object_list: list[Any], obj: Any, *_: Any, **__: Any) -> None:
            object_list[:], self._in_python = [obj] * len(object_list), True

        return {
            **dict.fromkeys(("all_reduce", "reduce", "broadcast"), in_place),
            **dict.fromkeys(("all_gather_into_tensor", "all_gather_single"), into_one),
            "all_gather": all_gather,
            "all_gather_object": objects,
            "barrier": lambda *_, **options: finish((), options),
        }

    def _mark(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if (storage := storage_of(tensor)) is not None:
                self._made_up[key_of(tensor)] = StorageWeakRef(storage)

    def is_made_up(self, value: Any) -> bool:
        return bool(self._made_up) and any(key_of(tensor) in self._made_up for tensor in tensors_in(value))

    def after_op(self, name: str, arguments: tuple[Any, ...], outputs: Any) -> None:
        if self.is_made_up(arguments):
            self._in_python |= name == "local_scalar_dense"
            self._mark(tensors_in(outputs))
        elif self._in_python:
            has_number = name in _ARITHMETIC and any(isinstance(each, int | float) for each in arguments)
            self._mark(tensors_in(outputs) if has_number or name == "lift_fresh" else ())
