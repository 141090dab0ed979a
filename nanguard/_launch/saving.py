"""Checks the weights that a script saves with ``torch.save`` or safetensors' ``save_file``.

A script under the launcher has no guard to call ``audit()`` on before it saves. So a save is refused if it
holds the non-finite state of a guarded model. Non-finite weights of any other model, such as an EMA, are
named and saved, and the file that they would replace is kept. Every other save is left exactly as it is.

A file that holds a guarded model is one of its checkpoints, of which the guard may keep a backup.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from nanguard._api import SCALARS, Options, Patches, non_finite_kinds, parts_of
from nanguard._incident import is_capture, listed, warn
from nanguard._launch.discovery import Guarded, ModuleRegistry, with_inner_optimizers

_REFUSED_SUFFIX = ".nonfinite"
_KEPT_SUFFIX = ".before-nan"
_NAMES_OF_WEIGHTS = frozenset({"weight", "bias", "running_mean", "running_var"})
_DEEPEST_OBJECT = 2  # objects within objects that are searched, such as a Learner and its EMA
_NAMES_SHOWN = 3


@dataclass(frozen=True, eq=False)
class _Entry:
    """One floating-point tensor in the object that is being saved."""

    keys: tuple[str, ...]  # that lead to it
    tensor: Tensor  # this rank's part, if it is sharded
    shape: torch.Size  # of the whole

    @property
    def name(self) -> str:
        return ".".join(self.keys) or "the tensor"

    @property
    def own_name(self) -> str:
        """The last part of the name, by which its module would know it."""
        return self.name.rpartition(".")[2]


@dataclass
class _Findings:
    """What is wrong with the object that is being saved."""

    non_finite: Guarded | None = None  # the guard whose non-finite state it holds
    names: list[str] = field(default_factory=list)  # of the other non-finite weights
    owners: list[Guarded] = field(default_factory=list)  # the guards of whose models it is a checkpoint


class SaveCheck:
    """Wraps the functions that save tensors. ``exempt`` holds the globs of ``--exempt``."""

    def __init__(
        self,
        patches: Patches,
        modules: ModuleRegistry,
        open_guards: Callable[[], list[Guarded]],
        exempt: Sequence[str],
    ) -> None:
        self._patches, self._modules, self._open_guards = patches, modules, open_guards
        self._exempts = Options(exempt=exempt).exempts
        self._is_finite: dict[str, bool] = {}  # for each path, whether the latest save there was
        self._folders: set[str] = set()  # that checkpoints have been saved to
        self._said: set[str] = set()

    def install(self) -> None:
        """Wrap ``torch.save``. Its two names must stay one function, or it could not be pickled."""
        before = torch.save
        is_one_function = before is torch.serialization.save
        self._patches.wrap_global(torch.serialization if is_one_function else torch, "save", self._torch_save)
        if is_one_function:
            torch.save = torch.serialization.save
            self._patches.on_undo(lambda: setattr(torch, "save", before))

    def _torch_save(
        self, original: Callable[..., Any], /, obj: Any, f: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if is_capture(obj):
            return original(obj, f, *args, **kwargs)
        return self._save(original, obj, f, *args, **kwargs)

    def save_file(
        self, original: Callable[..., Any], /, tensors: Any, filename: Any, *args: Any, **kwargs: Any
    ) -> Any:
        return self._save(original, tensors, filename, *args, **kwargs)

    def _save(self, save: Callable[..., Any], content: Any, target: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Save ``content`` to ``target``, which is a path, an open file or a buffer in memory."""
        if torch.compiler.is_compiling():
            return save(content, target, *args, **kwargs)
        is_path = isinstance(target, str | os.PathLike)
        name = os.fspath(target) if is_path else getattr(target, "name", None)
        path = os.path.abspath(name) if isinstance(name, str) else None
        findings = self._examine(content, in_memory=path is None)
        if findings.non_finite:
            # An open file is empty already. For a path, the state is still worth having for a post-mortem.
            save(content, f"{path}{_REFUSED_SUFFIX}" if is_path else target, *args, **kwargs)
            if is_path:
                warn("nanguard: %s was not written. The state is in %s%s", name, name, _REFUSED_SUFFIX)
            findings.non_finite.attachment.audit()
        for guard in findings.owners if is_path else ():
            guard.attachment.state.events.before_save()
        if findings.names:
            is_kept = path is not None and is_path and self._keep_earlier_file(path)
            self._warn(findings.names, name if path else None, is_kept)
        result = save(content, target, *args, **kwargs)
        if path:
            self._is_finite[path] = not findings.names
            if is_path and findings.owners and not findings.names:
                self._note_checkpoint(path, findings.owners)
        return result

    def _note_checkpoint(self, path: str, owners: list[Guarded]) -> None:
        """A script that makes a folder for each save may remove it again, so the backup goes above those."""
        self._folders.add(folder := os.path.dirname(path))
        above = os.path.dirname(folder)
        is_one_of_many = any(each != folder and os.path.dirname(each) == above for each in self._folders)
        for guard in owners:
            guard.attachment.state.events.after_save(path, above if is_one_of_many else folder, is_part=True)

    # Finding non-finite weights

    def _examine(self, content: Any, in_memory: bool) -> _Findings:
        """Find the non-finite weights. A save to memory may be a mere copy, and is never refused."""
        try:
            entries = list(_entries_in(content))
            suspects = _with_nan_or_positive_inf(entries)
            for guard in reversed(self._open_guards()) if suspects else ():
                own = _with_nan_or_positive_inf(list(_entries_in([guard.models, guard.optimizers])))
                copies = [each for each in suspects if any(_is_copy(each.tensor, it.tensor) for it in own)]
                if copies and guard.attachment.audit_failure() is None:  # the guard knows them to be meant
                    suspects = {each: kinds for each, kinds in suspects.items() if each not in copies}
                elif copies and not in_memory:
                    return _Findings(non_finite=guard)
            shapes = {each.shape for each in entries}
            return _Findings(
                names=self._names_of_weights(suspects, entries) if suspects else [],
                owners=[guard for guard in self._open_guards() if _is_checkpoint_of(guard, shapes)],
            )
        except Exception as error:  # the check's own failure must not cost the checkpoint
            self._say_once(
                "failure", f"could not check what is being saved, and saves it as it is: {error!r}"
            )
            return _Findings()

    def _names_of_weights(self, suspects: dict[_Entry, set[str]], entries: Sequence[_Entry]) -> list[str]:
        """Pick the suspects that are weights, and not metrics, predictions or data.

        Weights are known by a name that a module uses for that shape, or as one of a list of tensors that
        have the shapes of a model's parameters. A buffer may hold +Inf by design, as a running minimum does.
        """
        models = self._modules.models().outermost
        in_models = {(each.own_name, each.tensor.shape) for each in _entries_in(models)}
        shapes_of_models = [
            [each.shape for each in model.parameters() if not nn.parameter.is_lazy(each) and is_kept(each)]
            for model in models
            for is_kept in (lambda _: True, lambda each: each.requires_grad)
        ]
        names = []
        for entry, kinds in suspects.items():
            parts, shape = entry.name.split("."), entry.tensor.shape
            has_usual_name = entry.own_name in _NAMES_OF_WEIGHTS and "." in "".join(entry.keys[-1:])
            is_weight = isinstance(entry.tensor, nn.Parameter) or has_usual_name
            if "NaN" in kinds and not is_weight:
                beside = [each.tensor.shape for each in entries if each.keys[:-1] == entry.keys[:-1]]
                is_weight = (entry.own_name, shape) in in_models or (
                    len(beside) > 1 and beside in shapes_of_models
                )
            # The script may have put the model's names under keys of its own, such as "ema" and "module".
            if is_weight and not any(self._exempts(".".join(parts[at:])) for at in range(len(parts))):
                names.append(entry.name)
        return names

    # Keeping the good file

    def _keep_earlier_file(self, path: str) -> bool:
        """Rename the file that is about to be replaced, unless a better one has been kept already."""
        kept = path + _KEPT_SUFFIX
        if os.path.isfile(path) and self._is_finite.get(path, not os.path.exists(kept)):
            with suppress(OSError):  # another rank has been first
                os.replace(path, kept)
                return True
        return False

    # Messages

    def _warn(self, names: Sequence[str], file: str | None, is_kept: bool) -> None:
        shown = listed(names, _NAMES_SHOWN)
        message = f"the weights being saved{f' to {file}' if file else ''} are not finite: {shown}"
        if is_kept:
            message += f". The earlier file is kept as {file}{_KEPT_SUFFIX}"
            self._said.discard(shown)
        self._say_once(shown, f"{message}. If these values are meant, pass their names to --exempt")

    def _say_once(self, topic: str, message: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            warn("nanguard: %s", message)


def _entries_in(content: Any) -> Iterator[_Entry]:
    """Yield the floating-point tensors in containers, modules, optimizers and the attributes of objects."""
    pending: list[tuple[tuple[str, ...], Any, int]] = [((), content, 0)]
    seen: dict[int, Any] = {}  # it keeps the values alive, so that no id is used twice
    for keys, value, depth in pending:
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, Tensor):
            tensor = value.detach().to_local() if hasattr(value, "to_local") else value  # type: ignore[attr-defined]
            is_plain = type(tensor) in (Tensor, nn.Parameter) and not (tensor.is_meta or tensor.is_nested)
            if is_plain and (tensor.is_floating_point() or tensor.is_complex()):
                yield _Entry(keys, tensor, value.shape)
            continue
        parts: Any
        if isinstance(value, nn.Module):
            parts = [*value.named_parameters(), *value.named_buffers()]
        elif hasattr(type(value), "zero_grad") and hasattr(value, "param_groups"):
            parts = [("state", getattr(each, "state", None)) for each in with_inner_optimizers(value)]
        else:
            held, is_object = parts_of(value, enters_objects=depth < _DEEPEST_OBJECT)
            parts, depth = list(held.items()), depth + is_object
        pending += [
            ((*keys, str(key) if type(key) in SCALARS else type(key).__name__), part, depth)
            for key, part in parts
            if type(part) not in SCALARS
        ]


def _is_checkpoint_of(guard: Guarded, shapes: set[torch.Size]) -> bool:
    """Return whether tensors of these shapes could be all that one of a guard's models trains."""
    trained = (
        {each.shape for each in model.parameters() if each.requires_grad and not nn.parameter.is_lazy(each)}
        for model in guard.models
    )
    return any(each and each <= shapes for each in trained)


def _with_nan_or_positive_inf(entries: Sequence[_Entry]) -> dict[_Entry, set[str]]:
    """Return the entries that hold a NaN or +Inf, with what they hold. A -Inf is taken for a mask."""
    found = non_finite_kinds([each.tensor for each in entries]) if entries else []
    return {entry: kinds for entry, kinds in zip(entries, found, strict=True) if kinds - {"-Inf"}}


def _is_copy(saved: Tensor, own: Tensor) -> bool:
    """Return whether two tensors are non-finite in the same places, which outlasts a move or a cast."""
    if saved.shape != own.shape or saved.layout is not torch.strided or own.layout is not torch.strided:
        return False
    return torch.equal(saved.isfinite().cpu(), own.isfinite().cpu())
