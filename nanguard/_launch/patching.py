"""Changes a library's classes once the script has imported it, for the rest of the process."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Action = Callable[[Any], None]


def around(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Make ``owner.name(...)`` call ``wrapper(original, ...)``."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def function(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, function)


def after(owner: type, name: str, action: Action) -> None:
    """Call ``action(instance)`` when the method has returned."""

    def wrapper(original: Callable[..., Any], instance: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(instance, *args, **kwargs)
        action(instance)
        return result

    around(owner, name, wrapper)


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, spec: ModuleSpec, action: Action) -> None:
        self._loader: Any = spec.loader
        self._spec, self._action = spec, action

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._action(module)


class _Finder:
    def __init__(self, actions: Mapping[str, Action]) -> None:
        self._actions = actions

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._actions:
            return None
        behind = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in behind if hasattr(finder, "find_spec"))
        if (spec := next(filter(None, specs), None)) and spec.loader:
            spec.loader = _Loader(spec, self._actions[name])  # type: ignore[assignment]
        return spec


def after_import(actions: Mapping[str, Action]) -> None:
    """Call each action with its module, as soon as that has been imported."""
    sys.meta_path.insert(0, _Finder(actions))
    for name in actions.keys() & sys.modules.keys():
        actions[name](sys.modules[name])
