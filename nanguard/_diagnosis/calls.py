"""Keeps each forward of a step until the step is judged, so that it can be run again.

This runs in every healthy step. So it reads nothing from a device, copies a batch only if the step may write
to it, and holds a bounded amount of memory.
"""

from __future__ import annotations

import functools
import inspect
import random
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, default_generator, is_autocast_enabled
from torch.overrides import TorchFunctionMode

from nanguard._core.training import Training
from nanguard._diagnosis._internals.dispatch import unobserved
from nanguard._diagnosis.batch import Arguments, inputs
from nanguard._diagnosis.tensors import has_nonfinite, storage_of
from nanguard._incident import Cause
from nanguard._torch.autograd import storage_id
from nanguard._torch.modules import is_a
from nanguard._torch.tensors import version
from nanguard._tree import batch_leaves, loss_in, rebuild_batch

# To read the state of these takes 10 and 30 microseconds, so it is saved only if the step draws from them.
SLOW_STREAMS: dict[str, tuple[Callable[[], Any], Callable[[Any], None]]] = {
    "random": (random.getstate, random.setstate),
    "numpy.random": (partial(np.random.get_state, legacy=False), np.random.set_state),
}

_MOST_CALLS = 256
_MOST_UNUSED = 64  # calls whose loss was not seen in backward: an evaluation may have forgotten no_grad
_MOST_BYTES = 128 << 20  # on the host and on devices together, besides the latest batch and one suspect
_FIRST_STEPS = 2  # which show whether a step writes to its batch, and which streams it draws from
_NO_SUSPECT = None, (False, False)
_TESTS = frozenset({"isfinite", "isnan", "isinf", "item", "__float__", "ne", "eq", "__ne__", "__eq__"})


def is_same_state(first: Any, second: Any) -> bool:
    """Return whether two states of a random generator are equal. Numpy's are dicts that hold arrays."""
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(is_same_state(first[key], second[key]) for key in first)
    return np.array_equal(first, second) if isinstance(first, np.ndarray) else bool(first == second)


class RandomState:
    """A copy of the global random state of torch, of one accelerator, and of numpy and Python."""

    __slots__ = ("_device", "_on_device", "_torch", "others", "slow")

    def __init__(self, device: torch.device | None, slow: Iterable[str] = SLOW_STREAMS) -> None:
        """``device`` is the accelerator, if there is one. ``slow`` says which ``SLOW_STREAMS`` to save."""
        self._device = device
        self._torch = default_generator.get_state()
        self._on_device = torch.get_device_module(device).get_rng_state(device) if device else None
        self.slow = {name: SLOW_STREAMS[name][0]() for name in slow} if slow else {}
        self.others: Sequence[RandomState] = ()  # for the further accelerators of a model that spans several

    def by_stream(self) -> dict[str, Any]:
        """Return the states by name, in the form that captures store."""
        return {"torch": self._torch, "on_device": self._on_device, **self.slow}

    def moved(self) -> set[str]:
        """Return the slow streams that have been drawn from since this copy was made."""
        return {
            name for name, state in self.slow.items() if not is_same_state(state, SLOW_STREAMS[name][0]())
        }

    def restore(self) -> None:
        for other in self.others:
            other.restore()
        set_random_state(self.by_stream(), self._device)


def set_random_state(streams: Mapping[str, Any], device: torch.device | None) -> None:
    """Set the streams to what ``RandomState.by_stream`` gave. A device's is left alone without ``device``."""
    default_generator.set_state(streams["torch"])
    if device and streams["on_device"] is not None:
        torch.get_device_module(device).set_rng_state(streams["on_device"], device)
    for name, (_, set_state) in SLOW_STREAMS.items():
        if name in streams:
            set_state(streams[name])


@cache
def _any_random_state() -> RandomState:
    """Return one state for all the calls that will never be replayed."""
    return RandomState(None, ())


@cache
def _type_of(device: torch.device) -> str:
    return device.type


class Call:
    """One call of a watched function or of a module's forward, with all that it takes to repeat it.

    One is made in every step, so the fields that are rarely set have their defaults on the class.

    Attributes:
        function: What was called.
        arguments: Its ``(args, kwargs)``, in new containers and detached from the graph.
        device: Where the model is.
        watched: Whether the function returns the loss. If not, it is a module's forward.
        random: The random state just before the call.
        autocast: The dtype of the autocast that the call ran under, if any.
        inner_autocast: That of one which the function enters around the model, once a replay has shown it.
        loss: The detached loss of a watched call, once backward has reached it.
        obstacle: Why it cannot be replayed, if that is known.
        is_downstream: Whether backward goes on into one of its arguments.
        is_guilty: Whether diagnosis has found the fault in it.
        was_released: Whether its arguments were dropped to save memory.
        cause: What a replay has found behind an error that it raised, if the step has gone on.
        forwards: For a call that was made from a tape, the forwards that it runs.
        caller: For a module that a method of the model called, the method's name. Its input is no batch.
        entry: That method's own call, on the first module that it called, if its arguments were intact.
    """

    cause: Cause | None = None
    forwards: Sequence[Call] = ()
    caller: str | None = None
    entry: Call | None = None
    inner_autocast: torch.dtype | None = None
    loss: Tensor | None = None
    obstacle: str | None = None
    is_downstream = False
    is_guilty = False
    was_released = False

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: Arguments,
        device: torch.device,
        watched: bool,
        clone: bool,
        streams: Iterable[str],
    ) -> None:
        self.function, self.device, self.watched, self._cloned = function, device, watched, clone
        self._versions: list[tuple[Tensor, int]] = []
        self._arrays: list[np.ndarray[Any, Any]] = []
        args, kwargs = arguments
        hold = self._hold
        self.arguments: Arguments = rebuild_batch(args, hold), rebuild_batch(kwargs, hold) if kwargs else {}
        kind = _type_of(device)
        self.random = RandomState(None if kind == "cpu" else device, streams)
        self.autocast = torch.get_autocast_dtype(kind) if is_autocast_enabled(kind) else None

    def _hold(self, leaf: Any) -> Any:
        """Return what to keep of one leaf of the arguments, and note a tensor's version."""
        if not isinstance(leaf, Tensor):
            if isinstance(leaf, np.ndarray):
                self._arrays.append(leaf)
            return leaf
        if leaf.requires_grad:  # or the graph behind it would stay alive
            self.is_downstream |= not leaf.is_leaf
            leaf = leaf.detach().requires_grad_()
        self._versions.append((leaf, version(leaf)))
        return fresh_copy(leaf) if self._cloned else leaf

    @property
    def trainer(self) -> Any:
        """The transformers Trainer whose method was called, if any. Lightning's Trainer has no ``args``."""
        inner = inspect.unwrap(self.function, stop=inspect.ismethod)
        owner = getattr(inner, "__self__", None)
        return (
            owner
            if is_a(owner, "Trainer") and hasattr(getattr(owner, "args", None), "train_batch_size")
            else None
        )

    def was_written_to(self) -> bool:
        """Return whether a tensor of the original batch has been changed in place since the call began."""
        return any(version(tensor) != before for tensor, before in self._versions)

    def is_intact(self) -> bool:
        """Return whether ``arguments`` still holds the values that the call was given."""
        return self._cloned or not self.was_written_to()

    def has_nonfinite_loss(self) -> bool:
        """Return whether the call's loss is known to be non-finite. This reads from the loss's device."""
        try:
            return self.loss is not None and has_nonfinite(self.loss)
        except RuntimeError:  # a CUDA graph made the loss, and its next run has freed that memory
            return False

    def suspicion(self) -> tuple[bool, bool]:
        """Return whether its loss, and whether an input, is non-finite. Only CPU tensors are read."""
        on_host = (tensor for _, tensor in inputs(self.arguments) if tensor.is_cpu)
        return self.loss is not None and self.loss.is_cpu and has_nonfinite(self.loss), any(
            map(has_nonfinite, on_host)
        )

    def memory(self) -> dict[int, int]:
        """Return the size of each storage and numpy array that this call keeps alive, by its id."""
        tensors = [tensor for tensor, _ in self._versions]
        if self._cloned:
            tensors += [leaf for _, leaf in batch_leaves(self.arguments) if isinstance(leaf, Tensor)]
        sizes = {storage_id(each): each.nbytes() for each in map(storage_of, tensors) if each is not None}
        for array in self._arrays:
            owner = array.base if isinstance(array.base, np.ndarray) else array
            sizes[id(owner)] = owner.nbytes
        return sizes | self.entry.memory() if self.entry else sizes

    def compact(self) -> None:
        """Keep only the batch's own values: not the originals of clones, nor a dataset that it is a slice of.

        Slices are copied on the CPU alone, as on an accelerator that would add launches to a healthy step.
        """
        tensors = [tensor for tensor, _ in self._versions]
        if not self._cloned:
            if not all(each.is_cpu and each.layout is torch.strided for each in tensors):
                return
            own_bytes = sum(each.nbytes for each in tensors) + sum(each.nbytes for each in self._arrays)
            if self.was_written_to() or 2 * own_bytes > sum(self.memory().values()):
                return
            self.arguments, self._cloned = rebuild_batch(self.arguments, fresh_copy), True
            self._arrays = [leaf for _, leaf in batch_leaves(self.arguments) if isinstance(leaf, np.ndarray)]
        self._versions = []

    def release(self) -> None:
        """Drop the batch, after which the call cannot be replayed.

        The random state goes too. It is small, but a block that stays between two freed batches can keep
        glibc from reusing their memory, and the process would grow with every micro-batch.
        """
        self.arguments, self._versions, self._arrays, self.was_released = ((), {}), [], [], True
        self.random, self.entry = _any_random_state(), None
        self.obstacle = "the step's batches are too large to keep them all"

    @contextmanager
    def conditions(self) -> Iterator[None]:
        """Enter the random state and the autocast under which the call ran."""
        self.random.restore()
        with ExitStack() as stack:
            if torch.amp.is_autocast_available(self.device.type):
                enabled = self.autocast is not None
                stack.enter_context(
                    torch.autocast(self.device.type, self.autocast, enabled, cache_enabled=False)
                )
            yield


def fresh_copy(leaf: Any) -> Any:
    """Return a copy of a tensor or an array that shares no memory and no graph with it."""
    if isinstance(leaf, Tensor):
        return leaf.detach().clone().requires_grad_(leaf.requires_grad)
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


class Calls:
    """The calls of the step in progress, and what earlier steps have shown of how to keep them.

    A watched call is pending until backward reaches its loss, and is then kept. Forwards of modules are
    listed apart, and serve when no function is watched. The first batches are cloned and all random streams
    are saved, until the first steps have shown whether that is needed.
    """

    def __init__(self, training: Training, other_bytes: Callable[[], int]) -> None:
        """``other_bytes`` tells how much of the memory limit the record of loaded batches has taken."""
        self._kept: deque[Call] = deque(maxlen=_MOST_CALLS)
        self._forwards: deque[Call] = deque(maxlen=_MOST_UNUSED)
        self._pending: deque[Call] = deque(maxlen=_MOST_UNUSED)
        self.latest: Call | None = None
        self._training, self._other_bytes = training, other_bytes
        # What each earlier call keeps alive, oldest first, and a figure that their sum does not exceed.
        self._memory: weakref.WeakKeyDictionary[Call, dict[int, int]] = weakref.WeakKeyDictionary()
        self._bytes = 0
        self._suspect: tuple[Call | None, tuple[bool, bool]] = _NO_SUSPECT
        self._gradients_went_bad = False
        self._steps_to_learn = _FIRST_STEPS
        self._writes_to_inputs: bool | None = None
        self.streams: set[str] = set()  # the slow random streams that the step is known to draw from

    def note(
        self, function: Callable[..., Any], arguments: Arguments, device: torch.device, watched: bool
    ) -> Call:
        """Record a call that is about to run."""
        streams = SLOW_STREAMS if self._steps_to_learn else self.streams
        call = Call(function, arguments, device, watched, self._writes_to_inputs is not False, streams)
        if self.latest is not None:
            self._charge(self.latest, call)
        self.latest = call
        (self._pending if watched else self._forwards).append(call)
        return call

    def _charge(self, earlier: Call, latest: Call) -> None:
        """Count an earlier call against the memory limit, and release the oldest batches to stay under it.

        Memory that the latest call shares, such as a dataset that is one tensor, costs nothing. Once the
        gradients on the CPU are non-finite, the guilty batch is among those held, and newer ones go instead.
        """
        shared = latest.memory()

        def cost() -> dict[int, int]:
            return {key: size for key, size in earlier.memory().items() if key not in shared}

        memory, limit = cost(), _MOST_BYTES - self._other_bytes()
        if self._bytes + sum(memory.values()) > limit:
            self._writes_to_inputs = self._writes_to_inputs or earlier.was_written_to()
            earlier.compact()
            memory = cost()
        self._memory[earlier] = memory
        self._bytes += sum(memory.values())
        if self._bytes <= limit or self._recount() <= max(limit, 0):
            return
        if not self._gradients_went_bad and self._has_bad_gradient_on_host():
            self._gradients_went_bad = True
            self._release(earlier, is_suspect=True)
        elif self._gradients_went_bad or sum(memory.values()) > limit:  # it would push all others out in vain
            self._release(earlier)
        while self._recount() > max(limit, 0):
            self._release(next(iter(self._memory)))

    def _has_bad_gradient_on_host(self) -> bool:
        gradients = (parameter.grad for parameter in self._training.parameters)
        return any(each is not None and each.is_cpu and has_nonfinite(each) for each in gradients)

    def _recount(self) -> int:
        """Count each storage once, and leave out the calls that have been freed."""
        sizes = {key: size for memory in self._memory.values() for key, size in memory.items()}
        self._bytes = sum(sizes.values())
        return self._bytes

    def _release(self, call: Call, is_suspect: bool = False) -> None:
        """Drop a call's batch, unless it is the likeliest so far to be the cause of a bad step."""
        del self._memory[call]
        self._writes_to_inputs = self._writes_to_inputs or call.was_written_to()
        if self._steps_to_learn:  # now, since the random state goes with the batch
            self.streams |= call.random.moved()
        released: Call | None = call
        if (suspicion := max(call.suspicion(), (is_suspect, False))) > self._suspect[1]:
            released, self._suspect = self._suspect[0], (call, suspicion)
        if released is not None:
            released.release()

    def keep(self, call: Call, loss: Tensor) -> None:
        """Count a watched call as part of this step, now that backward has reached its loss."""
        call.loss = loss
        self._kept.append(call)
        if self._steps_to_learn:  # now, before the loader draws for the next batch
            self.streams |= call.random.moved()

    def of_this_step(self) -> list[Call]:
        """Return the calls to search for a cause.

        These are the watched calls that reached backward, or else the modules' forwards. The last resort is
        the watched calls whose loss backward never passed through, as it does not with a cached loss.
        """
        return list(self._kept or self._forwards or self._pending)

    def may_have_overflowed(self) -> bool:
        """Return whether the step may have had more calls than ``of_this_step`` lists."""
        calls = self._kept or self._forwards or self._pending
        return len(calls) == calls.maxlen

    def forget(self, calls: Collection[Call]) -> None:
        """Drop calls that have been reported, and that no step will use."""
        self._forwards = deque((call for call in self._forwards if call not in calls), _MOST_UNUSED)
        self._pending = deque((call for call in self._pending if call not in calls), _MOST_UNUSED)

    def forget_finished(self) -> None:
        """Drop the calls whose gradients the loop has zeroed.

        Each module's latest forward stays. It belongs to the next step in a loop that calls ``zero_grad``
        between forward and backward.
        """
        latest = {id(call.function): call for call in self._forwards}
        self._forwards = deque((c for c in self._forwards if c is latest[id(c.function)]), _MOST_UNUSED)
        self._pending = deque((call for call in self._pending if call.loss is None), _MOST_UNUSED)
        self._kept.clear()
        self._gradients_went_bad = False
        if self._suspect[0] not in (*self._forwards, *self._pending):
            self._suspect = _NO_SUSPECT

    def end_step(self, clean: bool) -> None:
        """Drop the step's calls. The first steps and bad ones show how the next must be kept."""
        if (self._steps_to_learn or not clean) and (calls := self._kept or self._forwards or self._pending):
            self._writes_to_inputs = self._writes_to_inputs or any(map(Call.was_written_to, calls))
            if self._steps_to_learn:
                self._steps_to_learn -= 1
                self.streams |= set() if self._kept else calls[0].random.moved()
        self.clear()

    def clear(self) -> None:
        self._kept.clear()
        self._forwards.clear()
        self._pending.clear()
        if self._bytes:
            self._memory.clear()
        self._bytes, self._suspect, self._gradients_went_bad = 0, _NO_SUSPECT, False
        self.latest = None


class _Tested(TorchFunctionMode):
    """Notes the first non-finite tensor whose value the code asks about, as in ``if loss.isnan():``."""

    value: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _TESTS and args and isinstance(args[0], Tensor):
            with unobserved():
                if self.value is None and has_nonfinite(args[0]):
                    self.value = args[0]
        return func(*args, **(kwargs or {}))


def returning_what_it_tested(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function that returns ``None`` or exits when its loss is not finite, to return that loss."""

    @functools.wraps(function, assigned=(), updated=())  # diagnosis asks whose method it is
    def tested(*args: Any, **kwargs: Any) -> Any:
        result = None
        with _Tested() as mode, suppress(SystemExit):
            result = function(*args, **kwargs)
        return result if loss_in(result) is not None else mode.value

    return tested
