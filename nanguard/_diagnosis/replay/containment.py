"""Keeps the ops of a replay from harming the run: it undoes their writes, and stops or fakes the rest."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from nanguard._core.copies import TensorCopy, refill
from nanguard._core.kernels import local
from nanguard._core.training import Training
from nanguard._diagnosis._internals.dispatch import unobserved
from nanguard._diagnosis.errors import NeedsOtherRanks, ReplayAborted
from nanguard._diagnosis.tensors import key_of, storage_of
from nanguard._diagnosis.trace.dispatch import DispatchTracer, Operator, describe_operator
from nanguard._diagnosis.trace.provenance import NanTracker, Source
from nanguard._torch.autograd import current_node, leaf_of
from nanguard._torch.frames import is_only_returning_gradients
from nanguard._tree import rebuild, tensors_in

_TORCHS_OWN = frozenset({"aten", "prim", "prims", "profiler"})

_ARITHMETIC = frozenset({"mul", "div", "add", "sub", "rsub", "pow", "full", "fill", "scalar_tensor"})

_INTEGERS = (torch.int32, torch.int64)
# Arguments that say where data lies, in ways that are not checked here.
_LAYOUTS = ("offsets", "lengths", "cum_seq", "cu_seq", "batch_sizes", "row_indices", "col_indices")
_UNCHECKED_OPS = ("sparse_coo", "max_unpool", "multilabel_margin_loss")
# The ops that ``_limits`` knows by name, or by the start of it.
_CHECKED_OPS = (
    "embedding", "nll_loss", "multi_margin_loss", "binary_cross_entropy", "bernoulli", "poisson",
    "repeat_interleave", "multinomial", "masked_scatter", "assert_async",
)  # fmt: skip
# Those whose CPU kernel refuses a NaN with an error, where a device's kernel would assert.
_VALUE_CHECKS = ("binary_cross_entropy", "multinomial", "bernoulli", "poisson")


class UndoingTracer(NanTracker):
    """A tracer that can save the tensors that the traced code writes to, and restore them."""

    def __init__(self, training: Training, make_finite: Collection[Source] = ()) -> None:
        super().__init__(training, make_finite)
        self._undo: dict[object, Callable[[], Any]] = {}

    def _save(self, target: Tensor) -> None:
        """Copy a tensor that is older than the replay, before the first write to it."""
        is_strided = target.layout is torch.strided
        key, storage = key_of(target), storage_of(target) if is_strided else None
        place = (key, target.storage_offset(), target.shape, target.stride()) if is_strided else key
        if key not in self.made and place not in self._undo:
            saved = TensorCopy(target, target.detach().clone())
            # FSDP frees the memory of the weights that it has gathered.
            self._undo[place] = lambda: refill([saved] if storage is None or storage.nbytes() else [])

    def undo_writes(self) -> None:
        """Restore the saved tensors and generators, the latest first."""
        while self._undo:
            self._undo.popitem()[1]()


class ContainedTracer(DispatchTracer, UndoingTracer):
    """A tracer that also stops the ops that a replay must not run, and saves the tensors that it writes to.

    Attributes:
        collectives: The fake collectives, and what was computed from their results.
        drew_elsewhere: Whether an op drew from a generator whose state at the real step is not known.
        saw_custom_code: Whether code ran that may launch a kernel that no op shows.
        halvings: Each row count that the step cut in two, and whether it took every other row.
    """

    def __init__(
        self, training: Training, make_finite: Collection[Source], is_trial: bool, deadline: float
    ) -> None:
        """It aborts the replay once ``time.monotonic`` has passed ``deadline``."""
        super().__init__(training, make_finite)
        self._deadline = deadline
        self.collectives = FakeCollectives()
        self.drew_elsewhere = False
        self.saw_custom_code = False
        self.halvings: set[tuple[int, bool]] = set()
        self._is_trial = is_trial

    def run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Check an op, save what it will overwrite, and then run and trace it."""
        op = describe_operator(func)
        self._refuse(op)
        if _has_bounds(op.name, op.arguments) and not all(tensor.is_cpu for tensor in tensors_in(args)):
            try:
                _check_bounds(op.name, op.bind(args, kwargs), self._is_trial)
            except ReplayAborted:
                if op.name in _VALUE_CHECKS:  # the CPU's error is traced like any other
                    self.trace(op, partial(_raise_on_host, func), args, kwargs)
                raise
        if op.namespace not in _TORCHS_OWN:
            self.before_unseen_write(None)
        targets = op.writes_to(args, kwargs) if op.written else []
        for target in targets:
            self._save(target)
        for generator in (
            (*args, *kwargs.values()) if op.namespace != "aten" or "generator" in op.arguments else ()
        ):
            if isinstance(generator, torch.Generator):
                self.drew_elsewhere = True
                self._undo[object()] = partial(generator.set_state, generator.get_state())
        result = self.trace(op, func, args, kwargs)
        if self.collectives.were_called:
            self.collectives.after_op(op.name, (*args, *kwargs.values()), (result, targets))
        if op.name in ("split", "split_with_sizes", "slice"):
            given, part = op.bind(args, kwargs), next(tensors_in(result))
            if 2 * len(part) == len(given["self"]):
                self.halvings.add((len(given["self"]), given.get("step") == 2))
        return result

    def _refuse(self, op: Operator) -> None:
        """Abort at an op that would wait for other ranks, keep them waiting too long, or write ``.grad``."""
        if time.monotonic() > self._deadline:
            raise ReplayAborted("the other ranks cannot wait any longer")
        if "c10d" in op.namespace:
            raise NeedsOtherRanks("the step runs a collective")
        leaf = leaf_of(current_node())
        if leaf is not None and key_of(leaf) not in self.made and not is_only_returning_gradients():
            raise ReplayAborted("the step runs backward itself")

    def before_unseen_write(self, target: Tensor | None) -> None:
        """Save a tensor that code is about to get raw access to, or all gradients if the tensor is not known.

        A kernel that is given pointers may write anywhere with no op to show it. Fused ones add to the real
        gradients.
        """
        if target is not None:
            with unobserved():
                self._save(target)
        elif not self.saw_custom_code:
            self.saw_custom_code = True
            with unobserved():
                for parameter in self._training.parameters:
                    for gradient in tensors_in((parameter.grad, getattr(parameter, "main_grad", None))):
                        self._save(local(gradient))  # to clone a DTensor here can crash the process


class FakeCollectives:
    """Fakes collectives during a replay, and marks the tensors that are computed from faked results.

    The other ranks take no part in a replay, so a real collective would hang. A gathered metric does not
    reach the loss, and the replay is valid. A gathered feature does reach it, and the replay is aborted.
    """

    def __init__(self) -> None:
        self._faked: dict[int | None, StorageWeakRef] = {}  # weak, so that no address is used again
        self._in_python = False  # a faked value was read, and any number may stem from it

    @property
    def were_called(self) -> bool:
        return bool(self._faked) or self._in_python

    def stand_ins(self) -> dict[str, Callable[..., None]]:
        """Return fakes for functions of ``torch.distributed``, which act as if all ranks held the same."""

        def finish(result: Any, options: dict[str, Any]) -> None:
            if options.get("async_op"):
                raise NeedsOtherRanks("the step runs a collective")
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
                self._faked[key_of(tensor)] = StorageWeakRef(storage)

    def is_faked(self, value: Any) -> bool:
        return bool(self._faked) and any(key_of(tensor) in self._faked for tensor in tensors_in(value))

    def after_op(self, name: str, arguments: tuple[Any, ...], outputs: Any) -> None:
        """Mark an op's outputs if they may depend on a faked value, even by way of a Python number."""
        if self.is_faked(arguments):
            self._in_python |= name == "local_scalar_dense"
            self._mark(tensors_in(outputs))
        elif self._in_python:
            has_number = name in _ARITHMETIC and any(isinstance(each, int | float) for each in arguments)
            self._mark(tensors_in(outputs) if has_number or name == "lift_fresh" else ())


def _raise_on_host(func: Any, *args: Any, **kwargs: Any) -> None:
    """Run an op on CPU copies, for torch's own error about a value that is out of range."""
    kwargs.pop("generator", None)
    args, kwargs = rebuild((args, kwargs), lambda each: each.cpu() if isinstance(each, Tensor) else each)
    func(*args, **kwargs)
    raise ReplayAborted("it would have given a kernel a value out of range")


@cache
def _has_bounds(name: str, arguments: tuple[str, ...]) -> bool:
    """Return whether ``_check_bounds`` has anything to say about an op with these arguments."""
    if "ctc_loss" in name:  # torch checks its lengths on the host
        return False
    words = ("index", "indices", *_LAYOUTS)
    return name.startswith(_CHECKED_OPS + _UNCHECKED_OPS) or any(
        word in each for each in arguments for word in words
    )


def _limits(name: str, given: Mapping[str, Any]) -> Iterator[tuple[Tensor, float, float]]:
    """Yield the op's arguments that its kernel checks, each with the lowest and highest value allowed."""
    subject, index, indices = given.get("self"), given.get("index"), given.get("indices")
    if isinstance(index, Tensor) and isinstance(subject, Tensor):
        if "dim" in given:
            size = subject.shape[given["dim"]] if subject.ndim else 1
            yield index, -size if name == "index_fill" else 0, size - 1
        else:
            yield index, -subject.numel(), subject.numel() - 1
    elif isinstance(indices, list | tuple) and isinstance(subject, Tensor):
        dim = 0
        for each in indices:
            if each is not None and each.dtype in _INTEGERS:
                yield each, -subject.shape[dim], subject.shape[dim] - 1
            dim += 1 if each is None or each.dtype in _INTEGERS else each.ndim
    elif name.startswith("embedding") and "backward" not in name:
        yield given["indices"], 0, len(given.get("weight", subject)) - 1
    elif name in ("nll_loss_forward", "nll_loss2d_forward", "multi_margin_loss"):
        target = given["target"]
        yield (
            target[target != given.get("ignore_index", -100)],
            0,
            given["self"].shape[given["self"].ndim > 1] - 1,
        )
    elif name == "binary_cross_entropy":
        yield from ((given["self"], 0, 1), (given["target"], 0, 1))
    elif name == "bernoulli" and isinstance(chance := given.get("p", subject), Tensor):
        yield chance, 0, 1
    elif name in ("poisson", "repeat_interleave"):
        yield given.get("repeats", subject), 0, torch.inf
    elif name == "multinomial":
        limits = torch.finfo(given["self"].dtype)
        yield from ((given["self"], 0, limits.max), (given["self"].sum(-1), limits.tiny, torch.inf))
    elif name == "masked_scatter":
        yield given["mask"].expand_as(given["self"]).sum(), 0, given["source"].numel()
    elif name == "assert_async":
        yield given["self"].bool(), 1, 1


def _check_bounds(name: str, given: Mapping[str, Any], is_trial: bool) -> None:
    """Check on the host what a device's kernel would assert, since one failed assert ends a CUDA process.

    ``given`` has every argument by name. ``is_trial`` says that the batch is not the real step's, and ops
    whose indices cannot be checked are then refused too.
    """
    for tensor, low, high in _limits(name, given):
        if tensor.numel() and not low <= tensor.min().item() <= tensor.max().item() <= high:
            raise ReplayAborted(f"it would have given {name} a value out of range")
    if is_trial and name.startswith(_UNCHECKED_OPS):
        raise ReplayAborted(f"the indices of {name} cannot be checked")
    for argument, value in given.items() if is_trial else ():
        is_layout = isinstance(value, Tensor) and any(word in argument for word in _LAYOUTS)
        if value is not None and (is_layout or (name, argument) == ("repeat_interleave", "output_size")):
            raise ReplayAborted(f"the {argument} of {name} cannot be checked")
