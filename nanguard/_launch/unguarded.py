"""Warns of parameters that keep getting gradients and being updated, and that no guard covers.

That is how Keras and hand-written updates train. They have no optimizer step that a guard could skip.
"""

from __future__ import annotations

import inspect
import math
import os
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from nanguard._api import (
    Attachment,
    Patches,
    is_in_backward,
    is_staging,
    leaves_behind,
    parameters_of,
    read_norms,
    tensors_in,
)
from nanguard._incident import listed, warn
from nanguard._launch.discovery import Guarded, ModuleRegistry
from nanguard._owners import owner_of

_CHECKS_IN_A_ROW = 6  # at the start, and whenever a check finds something new
_INTERVAL = 31  # backward passes between other checks: a prime, as a loop may alternate between models
_UPDATES_TO_WARN = 2  # one change may be a checkpoint that was loaded
_NAMES_SHOWN = 3


@dataclass
class _Watched:
    """A tensor that gets gradients, and that no guard has stepped since it was first seen."""

    tensor: weakref.ref[Tensor]
    norm: float  # at the latest check that saw it
    guarded_steps: int  # of all guards together, at that check
    updates: int = 0  # how many checks have found it changed
    is_settled: bool = False  # whether it has been reported, or needs no report


class UnguardedUpdates:
    """Checks some backward passes for parameters whose values have changed with no guarded step.

    A check walks the autograd graph, and reads the parameters that no guard has stepped since the last one.
    The values have to be read, because an update through ``.data`` leaves no other trace.

    ``left_alone`` returns the ids of the parameters that need no warning, as they have had one of their own
    or a framework's integration answers for them.
    """

    def __init__(
        self,
        modules: ModuleRegistry,
        open_guards: Callable[[], list[Guarded]],
        left_alone: Callable[[], set[int]],
    ) -> None:
        self._modules, self._open_guards, self._left_alone = modules, open_guards, left_alone
        self.backwards = 0
        self._check_all_until = _CHECKS_IN_A_ROW
        self._watched: dict[int, _Watched] = {}
        self._steps_at_last_check: weakref.WeakKeyDictionary[Attachment, int] = weakref.WeakKeyDictionary()
        self._reported: set[str] = set()
        self._has_failed = False

    def install(self, patches: Patches) -> None:
        patches.wrap_global(torch.autograd, "backward", self._backward)
        patches.wrap_global(torch.autograd, "grad", self._grad)

    def _backward(self, original: Callable[..., Any], /, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            self._before_backward(leaves_behind, tensors)
        return original(tensors, *args, **kwargs)

    def _grad(
        self, original: Callable[..., Any], /, outputs: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not torch.compiler.is_compiling():
            self._before_backward(_leaves_among, inputs)
        return original(outputs, inputs, *args, **kwargs)

    def _before_backward(self, find_leaves: Callable[[Any], list[Tensor]], tensors: Any) -> None:
        if is_in_backward():
            return
        self.backwards += 1
        is_due = self.backwards <= self._check_all_until or self.backwards % _INTERVAL == 0
        if is_due and not self._has_failed and not is_staging():
            try:
                self._check(find_leaves(tensors))
            except Exception as error:  # a warning's own failure must not end the run
                self._has_failed = True
                warn("nanguard: could not look for unguarded parameters, and training goes on: %r", error)

    def _check(self, leaves: Iterable[Tensor]) -> None:
        """Compare the leaves of one backward with what they were, and warn of those that keep changing."""
        guards = self._open_guards()
        if any(
            each.attachment.training.is_sharded for each in guards
        ):  # backward then runs on stand-ins for weights
            return
        held, stepped = self._covered(guards)
        self._watched = {
            key: each
            for key, each in self._watched.items()
            if key not in stepped and each.tensor() is not None
        }
        settled = {key for key, each in self._watched.items() if each.is_settled}
        leaves = [leaf for leaf in leaves if id(leaf) not in stepped | settled and _can_be_watched(leaf)]
        guarded_steps = sum(each.attachment.state.counters.steps for each in guards)
        for leaf, norm in zip(leaves, read_norms(leaves), strict=True):
            is_parameter = isinstance(leaf, nn.Parameter)
            if (watched := self._watched.get(id(leaf))) is None:
                self._watched[id(leaf)] = _Watched(weakref.ref(leaf), norm, guarded_steps)
                is_news = is_parameter and id(leaf) not in held
            else:
                # A plain tensor that changes within one guarded step is an input, as in an attack.
                may_be_weights = is_parameter or not guards or guarded_steps != watched.guarded_steps
                is_news = may_be_weights and norm != watched.norm and not math.isnan(watched.norm)
                if is_news:  # a NaN hides all later updates, so it counts for enough of them
                    watched.updates += _UPDATES_TO_WARN if math.isnan(norm) else 1
                watched.norm, watched.guarded_steps = norm, guarded_steps
            if is_news:
                self._check_all_until = self.backwards + _CHECKS_IN_A_ROW
        if any(self._watched[id(leaf)].updates >= _UPDATES_TO_WARN for leaf in leaves):
            self._report(leaves)

    def _covered(self, guards: Sequence[Guarded]) -> tuple[set[int], set[int]]:
        """Return the ids of the parameters that guards hold, and of those that may have been stepped lately.

        A guard that has never stepped counts among the second, since it has its own warning for that.
        """
        held, stepped = set[int](), set[int]()
        for guard in guards:
            parameters, steps = _parameters_updated_by(guard), guard.attachment.state.counters.steps
            held |= parameters
            if not steps or self._steps_at_last_check.get(guard.attachment) != steps:
                stepped |= parameters
            self._steps_at_last_check[guard.attachment] = steps
        return held, stepped

    def _report(self, leaves: Sequence[Tensor]) -> None:
        """Warn once of the leaves that have changed. The others go too, or each would get its own warning."""
        left_alone = self._left_alone()
        updated = [leaf for leaf in leaves if self._watched[id(leaf)].updates and id(leaf) not in left_alone]
        for leaf in leaves:
            self._watched[id(leaf)].is_settled = True
        if not updated or os.environ.get("RANK", "0") != "0":
            return
        if (names := listed(self._names(updated), _NAMES_SHOWN)) not in self._reported:
            self._reported.add(names)
            warn(
                "nanguard: these parameters are being trained and are not guarded: %s. No torch.optim "
                "optimizer updates them, so a NaN gradient will reach them. To have them guarded, train them "
                "with such an optimizer",
                names,
            )

    def _names(self, tensors: Sequence[Tensor]) -> list[str]:
        """Name tensors as their models do, or else by the script's variables, or else by their shapes."""
        unnamed, names = {id(each): each for each in tensors}, []
        for model in self._modules.models().outermost:
            names += [
                name for name, each in model.named_parameters() if unnamed.pop(id(each), None) is not None
            ]
        frame = inspect.currentframe()
        while frame and unnamed:
            if owner_of(frame).is_user:
                variables = [*frame.f_locals.items(), *frame.f_globals.items()]
                names += [name for name, each in variables if unnamed.pop(id(each), None) is not None]
            frame = frame.f_back
        return names + [f"a tensor of shape {tuple(each.shape)}" for each in unnamed.values()]


def _leaves_among(inputs: Any) -> list[Tensor]:
    """Return the leaves that ``autograd.grad`` is asked for. An iterator is left unread for it."""
    return list({id(each): each for each in tensors_in(inputs) if each.is_leaf}.values())


def _can_be_watched(tensor: Tensor) -> bool:
    """Return whether it is safe to read the tensor, and to keep a weak reference to it.

    ``Module.to`` and ``load_state_dict`` swap the contents of tensor subclasses, and of all parameters if a
    flag is set. That fails for a tensor that has a weak reference.
    """
    is_plain = (
        type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and not tensor.is_meta
    )
    has_memory = is_plain and not tensor.is_nested and tensor.untyped_storage().size() > 0
    return has_memory and not torch.__future__.get_swap_module_params_on_conversion()


def _parameters_updated_by(guard: Guarded) -> set[int]:
    """Return the ids of a guard's parameters, with the weights that its optimizers hold master copies of."""
    held = {id(each): each for optimizer in guard.optimizers for each in parameters_of(optimizer)}
    weights = {id(each): each for model in guard.models for each in model.parameters()}
    if held.keys().isdisjoint(weights):  # the copies may be flattened into one tensor
        return held.keys() | weights.keys()
    copied = {each.shape for key, each in held.items() if key not in weights}
    return held.keys() | {key for key, each in weights.items() if copied and each.shape in copied}
