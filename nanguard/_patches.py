"""Changes other people's objects in a way that can be undone, and that their copies do not inherit.

``Patches.wrap`` serves for one instance, and ``Patches.wrap_global`` for a class or a module.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from nanguard._torch.modules import hooks_in, is_scripted, without_hooks
from nanguard._torch.tensors import drop_empty_hook_table

_ABSENT: Any = object()
_MARK = "_nanguard_patch"


class WeakHook:
    """A hook that calls a method while its owner lives, so that a model never keeps its guard alive.

    It does nothing inside compiled code, where anything else would break the graph.
    """

    def __init__(self, method: Any = None) -> None:
        # Not weakref.WeakMethod, which takes longer than most of these hooks.
        self._owner: Callable[[], Any] = weakref.ref(method.__self__) if method else lambda: None
        self._function = method and method.__func__

    def __call__(self, *args: Any) -> None:
        if not is_compiling() and (owner := self._owner()) is not None:
            self._function(owner, *args)

    def __reduce__(self) -> tuple[Any, ...]:
        return WeakHook, ()


def eager_hook(method: Any) -> Callable[..., None]:
    """Return a weakly referenced hook that also runs under ``torch.compile``, with a graph break."""
    reference, function = weakref.ref(method.__self__), method.__func__

    def call(*args: Any) -> None:
        if (owner := reference()) is not None:
            function(owner, *args)

    def hook(*args: Any) -> None:
        if is_dynamo_compiling():
            torch.compiler.disable(call)(*args)
        elif (owner := reference()) is not None:
            function(owner, *args)

    return hook


class _Patch:
    """Marks a wrapper that ``Patches.wrap`` has put on an instance, and remembers what was there before."""

    def __init__(self, before: Any) -> None:
        self.before = before
        self.active = True


def _patch_of(value: Any) -> _Patch | None:
    return getattr(value.__func__, _MARK, None) if isinstance(value, MethodType) else None


def _beneath(value: Any, keep_active: bool) -> Any:
    """Return what lies under our wrappers, or with ``keep_active`` only under those that have been undone."""
    while (patch := _patch_of(value)) and not (keep_active and patch.active):
        value = patch.before
    return value


def _state_without_patches(self: Any) -> Any:
    """Stand in for ``__getstate__``, which pickle and deepcopy look up on the instance."""
    getstate = getattr(type(self), "__getstate__", vars)
    state = getstate(self)
    if not isinstance(state, dict):
        return state
    state = {key: _beneath(value, keep_active=False) for key, value in state.items() if not _hides(value)}
    return {key: value for key, value in without_hooks(state, _is_ours).items() if value is not _ABSENT}


def _copy_without_patches(self: Any) -> Any:
    """Stand in for ``__prepare_scriptable__``, as ``torch.jit.script`` would try to compile the hooks."""
    twin = object.__new__(type(self))
    vars(twin).update(_state_without_patches(self))
    return twin.__prepare_scriptable__() if hasattr(twin, "__prepare_scriptable__") else twin


_HIDERS = {"__getstate__": _state_without_patches, "__prepare_scriptable__": _copy_without_patches}


def _hides(value: Any) -> bool:
    return isinstance(value, MethodType) and value.__func__ in _HIDERS.values()


def _is_ours(hook: Any) -> bool:
    return type(hook) is WeakHook


def _stop_hiding(owner: Any) -> None:
    state = vars(owner)
    if not any(map(_patch_of, state.values())) and not any(map(_is_ours, hooks_in(state).values())):
        for name in _HIDERS:
            state.pop(name, None)


class Patches:
    """A set of changes that ``undo`` takes back."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], Any]] = []

    def on_undo(self, action: Callable[[], Any]) -> None:
        self._undo.append(action)

    def keep(self, part: object) -> None:
        """Keep alive, for as long as the changes last, a part that only weak hooks refer to."""
        self.on_undo(lambda: part)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """Make ``owner.name(...)`` call ``around(original, ...)``, on this instance only."""
        original = getattr(owner, name)
        patch = _Patch(vars(owner).get(name, _ABSENT))

        # A real bound method with the original's attributes, because LR schedulers inspect both.
        @functools.wraps(getattr(original, "__func__", original))
        def method(this: Any, /, *args: Any, **kwargs: Any) -> Any:
            if this is not owner:
                return getattr(type(this), name)(this, *args, **kwargs)
            return around(original, *args, **kwargs) if patch.active else original(*args, **kwargs)

        def undo() -> None:
            patch.active = False  # if someone has wrapped the patch since, it stays and only calls through
            vars(owner)[name] = _beneath(vars(owner).get(name, _ABSENT), keep_active=True)
            if vars(owner)[name] is _ABSENT:
                del vars(owner)[name]

        setattr(method, _MARK, patch)
        self._hide_from_copies(owner)
        vars(owner)[name] = MethodType(method, owner)
        self.on_undo(undo)

    def wrap_global(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """Make a class's method or a module's function call ``around(original, ...)``, for every caller."""
        original, before, is_active = getattr(owner, name), vars(owner).get(name, _ABSENT), True

        @functools.wraps(original)
        def function(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs) if is_active else original(*args, **kwargs)

        def undo() -> None:
            nonlocal is_active
            is_active = False  # if someone has wrapped the patch since, it stays and only calls through
            if vars(owner).get(name) is not function:
                return
            if before is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, before)

        setattr(owner, name, function)
        self.on_undo(undo)

    def before_forward(self, module: nn.Module, method: Callable[..., None]) -> None:
        """Call ``method(module, args, kwargs)`` ahead of the module's other hooks."""
        self._hide_from_copies(module)
        self.on_undo(
            module.register_forward_pre_hook(WeakHook(method), prepend=True, with_kwargs=True).remove
        )

    def after_forward(self, module: nn.Module, method: Callable[..., None]) -> None:
        """Call ``method(module, args, result)`` when the module's forward has ended, even by an error."""
        self._hide_from_copies(module)
        self.on_undo(module.register_forward_hook(WeakHook(method), always_call=True).remove)

    def after_unshard(self, module: nn.Module, method: Callable[..., None]) -> None:
        """Call ``method(module, args)`` behind the module's other hooks."""
        self._hide_from_copies(module)
        self.on_undo(module.register_forward_pre_hook(WeakHook(method)).remove)

    def before_load(self, module: nn.Module, method: Callable[..., None]) -> None:
        """Call ``method()`` before the module's own ``load_state_dict``."""
        hook = WeakHook(method)

        def load(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            hook()
            return original(*args, **kwargs)

        if not is_scripted(module):
            self.wrap(module, "load_state_dict", load)

    def after_load(self, module: nn.Module, method: Callable[..., None]) -> None:
        """Call ``method(module, incompatible_keys)`` after a state has been loaded into the module."""
        if not is_scripted(module):  # whose copies are made without its hooks
            self._hide_from_copies(module)
        # Through the class, since a ScriptModule runs these hooks but refuses to register one.
        self.on_undo(nn.Module.register_load_state_dict_post_hook(module, WeakHook(method)).remove)

    def before_state_dict(self, module: nn.Module, method: Callable[..., None]) -> None:
        """Call ``method(module, prefix, keep_vars)`` before the module's ``state_dict`` is taken."""
        if not is_scripted(module):
            self._hide_from_copies(module)
            self.on_undo(module.register_state_dict_pre_hook(WeakHook(method)).remove)

    def on_gradient(self, parameter: Tensor, method: Callable[..., None], accumulated: bool = True) -> None:
        """Hook a parameter's gradient, after or before it is accumulated. A frozen one is hooked too."""
        if not parameter.is_leaf or nn.parameter.is_lazy(parameter) or parameter.is_inference():
            return
        if parameter.is_floating_point() or parameter.is_complex():
            register = (
                parameter.register_post_accumulate_grad_hook if accumulated else parameter.register_hook
            )
            trainable = parameter.requires_grad
            parameter.requires_grad = True
            if not accumulated:
                self.on_undo(functools.partial(drop_empty_hook_table, parameter))
            self.on_undo(register(torch.utils.hooks.unserializable_hook(eager_hook(method))).remove)
            parameter.requires_grad = trainable

    def _hide_from_copies(self, owner: Any) -> None:
        for name in _HIDERS if isinstance(owner, nn.Module) else ["__getstate__"]:
            vars(owner)[name] = MethodType(_HIDERS[name], owner)
        self.on_undo(functools.partial(_stop_hiding, owner))


class SharedPatch:
    """A process-wide patch that all guards share. It is on for as long as one of them uses it."""

    def __init__(self, *installers: Callable[[Patches], None]) -> None:
        self._installers, self._installed = installers, Patches()
        self._users: set[int] = set()

    def use(self, user: Patches) -> None:
        """Keep the patch on until ``user`` is undone or freed."""
        is_first = not self._users
        self._users.add(id(user))
        user.on_undo(weakref.finalize(user, self._release, id(user)))
        for install in self._installers if is_first else ():
            install(self._installed)

    def _release(self, user: int) -> None:
        self._users.discard(user)
        if not self._users:
            self._installed.undo()


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute for the length of a block."""
    before = vars(owner).get(name, _ABSENT)
    plain = isinstance(vars(owner), dict)  # not a class; modules and wrappers intercept setattr
    put = vars(owner).__setitem__ if plain else functools.partial(setattr, owner)
    put(name, value)
    try:
        yield
    finally:
        if before is _ABSENT:
            delattr(owner, name)
        else:
            put(name, before)


class GlobalHook:
    """One of torch's process-wide hooks, which all guards share.

    torch walks its table of such hooks in place. The garbage collector can free an old guard meanwhile, and
    an entry that left the table just then would raise in the user's step. So the table has one entry for all
    guards.
    """

    def __init__(self, register: Callable[[Any], RemovableHandle]) -> None:
        self._register = register
        self._handle: RemovableHandle | None = None
        self._listeners: list[WeakHook] = []

    def __call__(self, *args: Any) -> None:
        if not is_compiling():
            for listener in self._listeners.copy():
                listener(*args)

    def add(self, method: Callable[..., None]) -> Callable[[], None]:
        """Add a listener. Return the function that removes it, which is safe to call in a finalizer."""
        self._listeners.append(listener := WeakHook(method))
        self._handle = self._handle or self._register(self)
        return partial(self._remove, listener)

    def _remove(self, listener: WeakHook) -> None:
        self._listeners.remove(listener)
        handle = self._handle
        # A walk that is at the table's only entry is over. Beside other people's, the hook stays, idle.
        if handle and not self._listeners and len(handle.hooks_dict_ref() or ()) <= 1:
            self._handle = None
            handle.remove()


before_any_step = GlobalHook(register_optimizer_step_pre_hook)
before_any_forward = GlobalHook(register_module_forward_pre_hook)
