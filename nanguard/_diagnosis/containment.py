"""A tracer that stops the ops that a replay must not run, and takes back its writes to older tensors."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nanguard._diagnosis import bounds
from nanguard._diagnosis.lineage import Birth, key_of
from nanguard._diagnosis.peers import Peers
from nanguard._diagnosis.tracer import Operator, Tracer, describe
from nanguard._diagnosis.unsafe import Unsafe
from nanguard._measure.kernels import local
from nanguard._restore.copies import Saved
from nanguard._setup import Setup
from nanguard._torch.autograd import current_node
from nanguard._torch.dispatch import unobserved
from nanguard._torch.frames import is_only_returning_gradients
from nanguard._torch.replay import leaf_of
from nanguard._tree import tensors_in

_TORCHS_OWN = frozenset({"aten", "prim", "prims", "profiler"})


class ContainedTracer(Tracer):
    def __init__(self, setup: Setup, heal: Collection[Birth], is_trial: bool) -> None:
        super().__init__(setup, heal)
        self.peers = Peers()
        self.drew_elsewhere = False  # from a generator whose earlier state is not known
        self.saw_custom_code = False  # which may hold a kernel that no op shows
        self.cuts: set[tuple[int, bool]] = set()  # row counts that were halved, and whether row by row
        self._is_trial = is_trial
        self._undo: dict[object, Callable[[], Any]] = {}

    def run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        op = describe(func)
        self._refuse(op, args, kwargs)
        if op.namespace not in _TORCHS_OWN:
            self.before_unseen_write(None)
        targets = op.writes_to(args, kwargs)
        for target in targets:
            self._save(target)
        for generator in (*args, *kwargs.values()):
            if isinstance(generator, torch.Generator):
                self.drew_elsewhere = True
                self._undo[object()] = partial(generator.set_state, generator.get_state())
        result = super().run(func, args, kwargs)
        self.peers.after_op(op.name, (*args, *kwargs.values()), (result, targets))
        if op.name in ("split", "split_with_sizes", "slice"):
            given, part = op.bind(args, kwargs), next(tensors_in(result))
            if 2 * len(part) == len(given["self"]):
                self.cuts.add((len(given["self"]), given.get("step") == 2))
        return result

    def _refuse(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if "c10d" in op.namespace:
            raise Unsafe("the step runs a collective")
        leaf = leaf_of(current_node())
        if leaf is not None and key_of(leaf) not in self.made and not is_only_returning_gradients():
            raise Unsafe("the step runs backward itself")
        if not all(tensor.is_cpu for tensor in tensors_in(args)):
            bounds.check(op.name, op.bind(args, kwargs), self._is_trial)

    def before_unseen_write(self, target: Tensor | None) -> None:
        """A kernel that is given pointers may write anywhere. Fused ones add to the real gradients."""
        if target is not None:
            with unobserved():
                self._save(target)
        elif not self.saw_custom_code:
            self.saw_custom_code = True
            with unobserved():
                for parameter in self._setup.parameters:
                    for gradient in tensors_in((parameter.grad, getattr(parameter, "main_grad", None))):
                        self._save(local(gradient))  # to clone a DTensor here can crash the process

    def _save(self, target: Tensor) -> None:
        key = key_of(target)
        is_strided = target.layout is torch.strided
        place = (key, target.storage_offset(), target.shape, target.stride()) if is_strided else key
        if key not in self.made and place not in self._undo:
            self._undo[place] = Saved(target, target.detach().clone()).refill

    def take_back(self) -> None:
        while self._undo:
            self._undo.popitem()[1]()
