"""Changes to other people's objects that can be undone and that their copies do not inherit."""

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
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from nanguard._torch.modules import hooks_in, without_hooks
from nanguard._torch.tensors import drop_empty_hook_table

_ABSENT: Any = object()
_MARK = "_nanguard_patch"


class WeakHook:
    """Calls a method while its owner lives, so that a model never keeps its guard alive."""

    def __init__(self, method: Any = None) -> None:
        # Not weakref.WeakMethod, which takes longer than most of these hooks.
        self._owner: Callable[[], Any] = weakref.ref(method.__self__) if method else lambda: None
        self._function = method and method.__func__

    def __call__(self, *args: Any) -> None:
        # Inside a compiled region the hook stands aside: anything else would break the graph.
        if not is_compiling() and (owner := self._owner()) is not None:
            self._function(owner, *args)

    def __reduce__(self) -> tuple[Any, ...]:
        return WeakHook, ()


def eager_hook(method: Any) -> Callable[..., None]:
    """As weak, but it never stands aside. From compiled code it runs eagerly and passes ``compiled=True``."""
    reference, function = weakref.ref(method.__self__), method.__func__

    def from_compiled(*args: Any) -> None:
        if (owner := reference()) is not None:
            function(owner, *args, compiled=True)

    def hook(*args: Any) -> None:
        if is_dynamo_compiling():
            torch.compiler.disable(from_compiled)(*args)
        elif (owner := reference()) is not None:
            function(owner, *args)

    return hook


class _Patch:
    def __init__(self, before: Any) -> None:
        self.before = before
        self.active = True


def _patch_of(value: Any) -> _Patch | None:
    return getattr(value.__func__, _MARK, None) if isinstance(value, MethodType) else None


def _beneath(value: Any, keep_active: bool) -> Any:
    while (patch := _patch_of(value)) and not (keep_active and patch.active):
        value = patch.before
    return value


def _state_without_patches(self: Any) -> Any:
    """Stands in for ``__getstate__``, which pickle and deepcopy look up on the instance."""
    getstate = getattr(type(self), "__getstate__", vars)
    state = getstate(self)
    if not isinstance(state, dict):
        return state
    state = {key: _beneath(value, keep_active=False) for key, value in state.items() if not _hides(value)}
    return {key: value for key, value in without_hooks(state, _is_ours).items() if value is not _ABSENT}


def _copy_without_patches(self: Any) -> Any:
    """Stands in for ``__prepare_scriptable__``: ``torch.jit.script`` would try to compile the hooks."""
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

        if not isinstance(module, torch.jit.ScriptModule):
            self.wrap(module, "load_state_dict", load)

    def after_load(self, module: nn.Module, method: Callable[..., None]) -> None:
        if not isinstance(module, torch.jit.ScriptModule):  # whose copies are made without its hooks
            self._hide_from_copies(module)
        # Through the class, since a ScriptModule runs these hooks but refuses to register one.
        self.on_undo(nn.Module.register_load_state_dict_post_hook(module, WeakHook(method)).remove)

    def on_gradient(self, parameter: Tensor, method: Callable[..., None], accumulated: bool = True) -> None:
        """Hook a parameter, even a frozen one: it may be thawed later."""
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
    def __init__(self, register: Callable[[Any], RemovableHandle]) -> None:
        self._register = register
        self._handle: RemovableHandle | None = None
        self._listeners: list[WeakHook] = []

    def __call__(self, *args: Any) -> None:
        if not is_compiling():
            for listener in self._listeners.copy():
                listener(*args)

    def add(self, method: Callable[..., None]) -> Callable[[], None]:
        """Returns the function that removes it, which is safe in a finalizer."""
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
after_any_forward = GlobalHook(register_module_forward_hook)
