"""Records the loss that a plain loop computes outside any function, so that it can be replayed.

A tape lists the forwards of the guarded modules, and each torch function that is called from the first one's
return until backward. It does no work on a device, and keeps only the tensors that came from outside, such as
the targets. On a bad step it becomes one more ``Call``, which goes from the batch to the loss.
"""

from __future__ import annotations

import builtins
import os
import sys
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack
from functools import lru_cache, partial
from types import FrameType, FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from nanguard._core.training import Training
from nanguard._diagnosis._internals.function_mode import Listener, OnResult, name_of, written_by
from nanguard._diagnosis.batch import TapeInputs, inputs, row_count
from nanguard._diagnosis.calls import Call, fresh_copy
from nanguard._diagnosis.tensors import has_nonfinite, key_of
from nanguard._owners import owner_of
from nanguard._torch import report_if_missing
from nanguard._torch.autograd import is_in_backward, is_staging, may_be_compiled
from nanguard._torch.frames import source_of
from nanguard._torch.tensors import version
from nanguard._tree import batch_leaves, rebuild, rebuild_batch, tensors_in

_MOST_ENTRIES = 1000  # of a tape
_MOST_CALLS = 50_000  # that the mode sees for one tape, with those that make no tensor
_MOST_TAPES = 64  # of a step, and forwards of a tape
_MOST_BYTES = 64 << 20  # of outside tensors on a step's earlier tapes, and on one that has several forwards
_MOST_FAILURES = 8  # tapes in a row that failed or were too long, after which no more are made

# Modules whose calls are no part of a loss: zero_grad, the loading of the next batch, and the guard's own.
_BOOKKEEPING = ("torch.optim.", "torch.nn.modules.module", "torch.utils.data.", "nanguard.")
# The properties that give a tensor's values.
_VIEWS = frozenset({"T", "mT", "H", "mH", "data", "real", "imag"})
_RANDOM = ("rand", "dropout", "bernoulli", "multinomial", "gumbel", "uniform", "poisson", "normal_")


class _Slot:
    """Stands for one tensor in the arguments of a tape's entries. The tensor itself is not kept."""

    __slots__ = ("storage",)

    def __init__(self, storage: int | None) -> None:
        self.storage = storage


class _Line(NamedTuple):
    """The line of the user's that called a torch function: its file, number, function and Python module."""

    file: str
    number: int
    function: str
    module: str


class _Entry(NamedTuple):
    """One call on a tape.

    Attributes:
        function: A torch function, or the ``Call`` of a guarded module's forward.
        arguments: A torch function's ``(args, kwargs)``, with slots in place of tensors.
        reads: The slots among the arguments, in order.
        writes: The storages that it changes in place.
        results: The slots of the tensors that it returned, in order.
        line: Where a torch function was called.
        has_grad: Whether gradients were being recorded.
        autocast: The dtype of the autocast that was on, if any.
    """

    function: Any
    arguments: Any
    reads: list[_Slot]
    writes: list[int | None]
    results: list[_Slot]
    line: _Line | None = None
    has_grad: bool = True
    autocast: torch.dtype | None = None


def _arrays_in(value: Any) -> list[Any]:
    return [leaf for _, leaf in batch_leaves(value) if isinstance(leaf, Tensor | np.ndarray)]


@lru_cache(maxsize=256)
def _caller_at(line: _Line) -> Callable[..., Any]:
    """Return a function that makes a call, and whose frame has the user's file and line.

    The tracer reads the line to blame from the stack, where the code that made the real call no longer is.
    """
    code = (lambda function, args, kwargs: function(*args, **kwargs)).__code__
    names: dict[str, Any] = {
        name: line.function for name in ("co_name", "co_qualname") if hasattr(code, name)
    }
    code = code.replace(co_filename=line.file, co_firstlineno=line.number, **names)
    return FunctionType(code, {"__name__": line.module, "__builtins__": builtins})


class Tape:
    """The calls that led to one loss.

    Attributes:
        entries: The calls, in order.
        forwards: Those of guarded modules.
        outside: Each tensor or array that no entry made, with its version when it was first used.
        nbytes: The size of those that only this tape keeps alive.
        loss: The slot and the value of the loss. Until backward, the latest scalar that has a gradient.
    """

    def __init__(self, training: Training, on_graph_freed: Callable[[Tape], None]) -> None:
        self.entries: list[_Entry] = []
        self.forwards: list[Call] = []
        self.outside: dict[_Slot, tuple[Any, int]] = {}
        self.nbytes = 0
        self.loss: tuple[_Slot, Tensor] | None = None
        self._training, self._on_graph_freed = training, on_graph_freed
        self._slots: dict[int, tuple[Callable[[], Any], _Slot]] = {}  # by the tensor's id
        self._with_graph: set[int] = set()  # the ids of the results that have a gradient and are alive

    # Recording

    def slot_of(self, tensor: Any) -> _Slot | None:
        known = self._slots.get(id(tensor))
        return known[1] if known and known[0]() is tensor else None

    def read(self, tensor: Any, kept: Any = None) -> _Slot:
        """Return an operand's slot. ``kept`` is a copy of it that a forward's ``Call`` holds anyway."""
        if slot := self.slot_of(tensor):
            return slot
        is_tensor = isinstance(tensor, Tensor)
        slot = _Slot(key_of(tensor) if is_tensor else None)
        if isinstance(tensor, nn.Parameter) or id(tensor) in self._training.names:
            # A weak reference to a parameter would make torch.utils.swap_tensors fail.
            self._slots[id(tensor)], self.outside[slot] = (lambda: tensor, slot), (tensor, -1)
            return slot
        if kept is None:
            kept = tensor.detach().requires_grad_() if tensor.requires_grad else tensor
            self.nbytes += kept.numel() * kept.element_size()
        self._slots[id(tensor)] = weakref.ref(tensor), slot
        self.outside[slot] = kept, version(kept) if is_tensor else -1
        return slot

    def before_write(self, targets: Iterable[Tensor]) -> list[int | None]:
        """Copy the outside tensors that are about to be changed, and return the storages that will be."""
        storages = list(map(key_of, targets))
        for slot, (kept, before) in self.outside.items():
            if slot.storage in storages and before >= 0 and key_of(kept) == slot.storage:
                self.outside[slot] = fresh_copy(kept), -1
        return storages

    def made(self, tensor: Tensor, slot: _Slot | None = None) -> _Slot:
        """Return a result's slot. An op in place returns a tensor that has one already."""
        slot = slot or self.slot_of(tensor) or _Slot(key_of(tensor))
        key = id(tensor)
        if isinstance(tensor, nn.Parameter):
            return self.read(tensor)
        if tensor.requires_grad and tensor.grad_fn is not None:
            self._with_graph.add(key)
            self._slots[key] = weakref.ref(tensor, _when_freed(weakref.ref(self), key)), slot
            if tensor.numel() == 1:
                self.loss = slot, tensor.detach()
        else:
            self._slots[key] = weakref.ref(tensor), slot
        return slot

    def forget(self, key: int) -> None:
        """Note that a result with a gradient has been freed. After the last, no backward can follow."""
        self._with_graph.discard(key)
        if not self._with_graph:
            self._on_graph_freed(self)

    def has_graph(self) -> bool:
        return bool(self._with_graph)

    # Replaying

    def _needed(self, loss: _Slot) -> list[_Entry]:
        """Return the entries that the loss depends on, and those that move the random streams."""
        slots, storages, needed = {loss}, {loss.storage}, []
        for entry in reversed(self.entries):
            draws = any(word in name_of(entry.function) for word in _RANDOM)
            if draws or not slots.isdisjoint(entry.results) or not storages.isdisjoint(entry.writes):
                needed.append(entry)
                slots.update(entry.reads)
                storages.update(slot.storage for slot in entry.reads)
        return needed[::-1]

    def as_call(self, loss: _Slot, value: Tensor) -> Call | None:
        """Return a call that computes a loss again, or ``None`` if the tape does not lead there."""
        entries = self._needed(loss)
        forwards = [entry for entry in entries if isinstance(entry.function, Call)]
        if not forwards or any(entry.function.obstacle for entry in forwards):
            return None
        first: Call = forwards[0].function
        # The first forward's arguments stay as they are, so that its inputs have their usual names.
        whole = forwards[0] if all(slot in self.outside for slot in forwards[0].reads) else None
        rows = row_count(first.arguments)
        values, named = {}, dict[str, _Slot]()
        for entry in entries:
            for slot in (slot for slot in entry.reads if slot in self.outside and slot not in values):
                values[slot], before = self.outside[slot]
                if before >= 0 and version(values[slot]) != before:
                    return None
                if not (whole and slot in whole.reads) and self._is_data(values[slot], rows):
                    path = _path_of(entry, values[slot])
                    named[f"{path} ({len(named) + 1})" if path in named else path] = slot

        def compute_loss(given: TapeInputs) -> Tensor:
            known = values | {slot: given.others[path] for path, slot in named.items()}
            if whole:
                known.update(zip(whole.reads, _arrays_in(given.forward), strict=True))
            for entry in entries:
                _run(entry, given.forward if entry is whole else None, known, first.device.type)
            return known[loss]

        given = TapeInputs(
            first.arguments if whole else ((), {}), {path: values[at] for path, at in named.items()}
        )
        if whole:  # as they were before the loss wrote to them
            originals = iter([values[slot] for slot in whole.reads])
            given.forward = rebuild_batch(given.forward, lambda leaf: _next_for(leaf, originals))
        call = Call(compute_loss, ((given,), {}), first.device, watched=True, clone=False, streams=())
        call.random, call.loss, call.forwards = first.random, value, [entry.function for entry in forwards]
        return call

    def _is_data(self, value: Any, rows: int) -> bool:
        """Return whether an outside tensor is a part of the batch, rather than a weight or a constant."""
        if (
            not isinstance(value, Tensor)
            or isinstance(value, nn.Parameter)
            or id(value) in self._training.names
        ):
            return False
        return (value.ndim > 0 and len(value) == rows) or has_nonfinite(value)


class TapedLoss(NamedTuple):
    """A scalar that a tape has shown: the tape, the scalar's slot, and its detached value."""

    tape: Tape
    slot: _Slot
    value: Tensor

    def as_call(self) -> Call | None:
        return self.tape.as_call(self.slot, self.value)


def _when_freed(tape: weakref.ref[Tape], key: int) -> Callable[[Any], None]:
    def callback(_: Any) -> None:
        # Within torch, the collector may have run between a test for modes and the call of one.
        if (alive := tape()) and (frame := sys._getframe().f_back):  # noqa: SIM102
            if not source_of(frame).startswith(("torch.overrides", "torch._tensor", "torch.nn.functional")):
                alive.forget(key)

    return callback


def _next_for(leaf: Any, values: Any) -> Any:
    return next(values) if isinstance(leaf, Tensor | np.ndarray) else leaf


def _path_of(entry: _Entry, tensor: Tensor) -> str:
    """Name an outside tensor by the call that first used it."""
    if entry.line:
        place = f"{os.path.basename(entry.line.file)}:{entry.line.number}"
        return f"the tensor given to {name_of(entry.function).strip('_')} at {place}"
    path = next((path for path, each in inputs(entry.function.arguments) if each is tensor), "an input")
    return f"{path} of {type(entry.function.function).__name__}"


def _run(entry: _Entry, arguments: Any, known: dict[_Slot, Any], device_type: str) -> None:
    """Make an entry's call again, and add its results to ``known``."""
    if entry.line is None:
        operands = iter([known[slot] for slot in entry.reads])
        args, kwargs = arguments or rebuild_batch(entry.function.arguments, lambda x: _next_for(x, operands))
        with entry.function.conditions():
            results = _arrays_in(entry.function.function(*args, **kwargs))
    else:
        args, kwargs = rebuild(entry.arguments, lambda leaf: known[leaf] if type(leaf) is _Slot else leaf)
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(entry.has_grad))
            is_on = entry.autocast is not None
            if is_on or torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, entry.autocast, is_on, cache_enabled=False))
            results = list(tensors_in(_caller_at(entry.line)(entry.function, args, kwargs)))
    known.update(zip(entry.results, (each for each in results if isinstance(each, Tensor)), strict=True))


def _users_line(frame: FrameType | None) -> _Line:
    while frame is not None and not owner_of(frame).is_user:
        frame = frame.f_back
    if frame is None:
        return _Line("", 1, "", "torch")
    code = frame.f_code
    return _Line(
        code.co_filename, frame.f_lineno, getattr(code, "co_qualname", code.co_name), source_of(frame)
    )


class Tapes:
    """Records a tape for each backward of a step, once it is enabled. A failure costs only that tape.

    It listens from the return of a guarded module until backward, the next such forward or the step. It
    stops sooner if the graph is freed, if compiled code is entered, or if the tape grows too long.

    Attributes:
        is_enabled: Whether tapes are being made.
        open: The tape whose backward has not come yet.
    """

    def __init__(self, training: Training, is_allowed: bool) -> None:
        self._training, self._is_allowed = training, is_allowed
        self.is_enabled = False
        self.open: Tape | None = None
        self._closed: deque[Tape] = deque(maxlen=_MOST_TAPES)
        self._running: _Entry | None = None  # the forward that is under way
        self._calls = self._failures = 0
        self._device_type = "cpu"
        self._listener = listener = Listener(self, Tapes._record, Tapes.close)
        owner = weakref.ref(self)
        self._on_graph_freed = lambda tape: (
            listener.turn_off() if (alive := owner()) and alive.open is tape else None
        )

    def enable(self) -> bool:
        """Make tapes from the next forward on, and return whether that is news. Shards cannot be replayed."""
        was_enabled = self.is_enabled
        self.is_enabled = (
            self._is_allowed and not self._training.is_sharded and self._failures < _MOST_FAILURES
        )
        return self.is_enabled and not was_enabled

    def pause(self) -> bool:
        """Stop listening if it is on for this thread, and return whether it was."""
        if was_on := self._listener.is_on_here():
            self._listener.turn_off()
        return was_on

    def latest_loss(self) -> TapedLoss | None:
        """Return what the open tape has shown of its loss so far."""
        tape = self.open
        return TapedLoss(tape, *tape.loss) if tape and tape.loss else None

    def before_forward(self, call: Call, arguments: Any) -> None:
        """Begin a forward's entry. ``arguments`` are the real ones, of which ``call`` holds copies."""
        if may_be_compiled():
            return
        while self._closed and (
            sum(tape.nbytes for tape in self._closed) > _MOST_BYTES
            or any(each.was_released for each in self._closed[0].forwards)
        ):
            self._closed.popleft()
        tape = self.open
        is_full = tape and (len(tape.forwards) >= _MOST_TAPES or tape.nbytes > _MOST_BYTES)
        if tape is None or is_full or not tape.has_graph() or tape.forwards[0].was_released:
            tape, self._calls = Tape(self._training, self._on_graph_freed), 0
        self.open, self._device_type = tape, call.device.type
        tape.forwards.append(call)
        try:
            pairs = zip(_arrays_in(arguments), _arrays_in(call.arguments), strict=True)
            self._running = _Entry(call, None, [tape.read(*pair) for pair in pairs], [], [])
        except Exception:
            self.discard()

    def after_forward(self, result: Any) -> None:
        """Finish the entry of the forward that has returned, if it has one, and record what follows."""
        entry, self._running = self._running, None
        if (tape := self.open) is None:
            return
        try:
            if entry:
                entry.results.extend(
                    tape.made(each) for each in _arrays_in(result) if isinstance(each, Tensor)
                )
                tape.entries.append(entry)
            if tape.has_graph():
                self._listener.turn_on()
        except Exception as error:
            report_if_missing(error, "a fault in a loss that is not watched may not be explained")
            self._give_up()

    def _give_up(self) -> None:
        """Drop the open tape, and make no more if that keeps happening."""
        self._failures += 1
        self.is_enabled &= self._failures < _MOST_FAILURES
        self.discard()

    def _record(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], frame: FrameType) -> OnResult:
        """Look at a torch function that is about to run, and ask for its result if it may be of the loss."""
        name, tape = name_of(func), self.open
        self._calls += 1
        if tape is None or self._calls > _MOST_CALLS or len(tape.entries) > _MOST_ENTRIES:
            self._give_up()
            return None
        if name == "__set__" or (name == "__get__" and name_of(func.__self__) not in _VIEWS):
            return None
        if source_of(frame).startswith(_BOOKKEEPING) or is_in_backward() or is_staging():
            return None
        describe = partial(self._entry, tape, func, args, kwargs, frame)
        try:
            entry = None if (written := written_by(func, args, kwargs)) is None else describe(written)
        except Exception:
            self.discard()
            return None

        def add(result: Any) -> None:
            """Add the call to the tape, if it has made or changed a tensor."""
            if self.open is not tape or not (entry or isinstance(result, Tensor | tuple | list)):
                return
            try:
                results = [result] if isinstance(result, Tensor) else list(tensors_in(result))
                if source_of(frame) == "torch.amp.grad_scaler":  # a replay takes the unscaled loss
                    if name == "mul" and (unscaled := tape.slot_of(args[0])):
                        tape.made(result, unscaled)
                elif entry or results:
                    finished = entry or describe(None)
                    finished.results.extend(map(tape.made, results))
                    tape.entries.append(finished)
            except Exception:
                self.discard()

        return add

    def _entry(self, tape: Tape, func: Any, args: Any, kwargs: Any, frame: FrameType, written: Any) -> _Entry:
        """Describe a call. One that changes ``written`` in place must be described before it runs."""
        reads: list[_Slot] = []

        def as_slot(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            reads.append(tape.read(leaf))
            return reads[-1]

        arguments, kind = rebuild((args, kwargs), as_slot), self._device_type
        writes = [] if written is None else tape.before_write(tensors_in(written))
        autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        return _Entry(
            func, arguments, reads, writes, [], _users_line(frame), torch.is_grad_enabled(), autocast
        )

    def close(self, loss: Tensor) -> None:
        """End the open tape, as backward is about to start from ``loss``."""
        tape = self.open
        self.discard()
        if tape and (slot := tape.slot_of(loss)):
            tape.loss, self._failures = (slot, loss.detach()), 0
            self._closed.append(tape)
        elif tape and tape.loss and not loss.requires_grad:  # a hook's copy of it, from within backward
            self._closed.append(tape)

    def discard(self) -> None:
        """Drop the open tape, and stop listening."""
        self.open = self._running = None
        self._listener.turn_off()

    def forget(self, forwards: Collection[Call]) -> None:
        """Drop the tapes that have one of these forwards."""
        if self.open and any(each in forwards for each in self.open.forwards):
            self.discard()
        kept = [tape for tape in self._closed if not any(each in forwards for each in tape.forwards)]
        self._closed = deque(kept, _MOST_TAPES)

    def forget_closed(self) -> None:
        self._closed.clear()

    def clear(self) -> None:
        if self.open:
            self.discard()
        self._closed.clear()

    def stop(self) -> None:
        self.is_enabled = self._is_allowed = False
        self.clear()

    def calls(self, with_open: bool = False) -> list[Call]:
        """Return the step's tapes as calls. The open one serves if asked for, or if no backward was seen."""
        tapes = [*self._closed, *([self.open] if self.open and (with_open or not self._closed) else [])]
        return [call for tape in tapes if tape.loss and (call := tape.as_call(*tape.loss))]
