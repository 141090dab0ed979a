"""Saves and loads captures: files with all that it takes to run one bad step again, in another process."""

from __future__ import annotations

import inspect
import os
import threading
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from typing import IO, Any

import torch
from torch import Tensor, nn

from nanguard._atomic import atomically
from nanguard._core.buffers import ModuleState
from nanguard._core.copies import Slot
from nanguard._core.training import Training
from nanguard._diagnosis.calls import Call, set_random_state
from nanguard._diagnosis.packing import Unpacker, pack, plain
from nanguard._diagnosis.replay.sandbox import gathered, has_room
from nanguard._incident import CAPTURE_FORMAT, is_capture, listed, printable, warn
from nanguard._log.log import Log
from nanguard._patches import Patches, replaced
from nanguard._torch.autograd import is_in_backward
from nanguard._torch.modules import is_wrapper, join, named_modules, named_parameters, own_buffers

VERSION = 1
_FOLDER = "nanguard_captures"
Modules = Sequence[tuple[str, nn.Module]]


def _guilty(calls: Sequence[Call], takes_forwards: bool) -> Call | None:
    """Return the call that is known to bring the fault back, if its batch is still as it was."""
    blamed = [call for call in calls if call.is_guilty]
    blamed = blamed or [call for call in calls if call.has_nonfinite_loss()]
    call = blamed[0] if blamed else calls[0] if len(calls) == 1 else None
    return (
        call
        if call and (call.watched or takes_forwards) and call.is_intact() and not call.was_released
        else None
    )


def save_capture(
    training: Training,
    buffers: ModuleState,
    log: Log,
    calls: Sequence[Call],
    at_fault: Collection[int],
    step: int,
) -> str | None:
    """Save a bad step from the rank that holds the guilty call, and return the file's path.

    Every rank must call this, before the update, and all get the path.
    """
    ranks, call, folder, path = training.ranks, None, None, None
    with log.surviving("save a capture"):
        # A launched script can watch nothing, so its model's forward has to do.
        call = _guilty(calls, takes_forwards=log.fallback_folder is not None)
        folder = log.folder() if log.is_main else None
    # A rank that is not known to be at fault may hold a healthy batch.
    claim = call and (call.is_guilty + (ranks.rank in at_fault or ranks.size == 1))
    # All ranks learn who writes, into which folder, and whether all can gather their weights.
    claims = ranks.gather((claim or 0, folder, not training.is_sharded or _can_gather(training)))
    writer = max(claims, key=lambda rank: claims[rank][0])
    if not claims[writer][0]:
        log.warn("no call", f"step {step} is not captured, as no one watched call is known to be behind it")
        return None
    log.captures += 1
    if not all(is_whole for _, _, is_whole in claims.values()):
        log.warn("no weights", f"step {step} is not captured, as its sharded weights cannot be gathered")
        return None
    with log.surviving("save a capture"), ExitStack() as stack:
        if training.is_sharded:
            stack.enter_context(gathered(training))
        if call and ranks.rank == writer:
            folder = next((folder for _, folder, _ in claims.values() if folder), ".")
            path = _write(folder, step, _content(training, buffers, call))
    return ranks.gather(path)[writer]


def _can_gather(training: Training) -> bool:
    """Return whether this rank could hold the whole weights of its sharded model."""
    if training.engine:  # below ZeRO 3 the weights are whole
        return not any(hasattr(parameter, "ds_tensor") for parameter in training.parameters)
    return bool(training.fsdp1 or training.fsdp2) and has_room(training)


def _content(training: Training, buffers: ModuleState, call: Call) -> dict[str, Any]:
    """Return what a capture stores. The buffers are those from before the step."""
    parameters = [(name, p) for name, p in named_parameters(training.modules) if not nn.parameter.is_lazy(p)]
    before = {key: saved.value for key, saved in buffers.before_step()}
    held = {
        name: before.get(Slot(module, key), own_buffers(module)[key])
        for name, (module, key) in _buffers_of(training.modules).items()
    }
    if any(hasattr(each, "device_mesh") for each in (*dict(parameters).values(), *held.values())):
        raise RuntimeError("a tensor-parallel model cannot be gathered")
    streams = {"device": call.device.type, **call.random.by_stream()}
    return {
        "parameters": {name: plain(parameter) for name, parameter in parameters},
        "frozen": [name for name, parameter in parameters if not parameter.requires_grad],
        "buffers": {name: plain(each) if isinstance(each, Tensor) else None for name, each in held.items()},
        "in_eval_mode": [name for name, m in training.modules if not (m.training or is_wrapper(m))],
        "arguments": pack(call.arguments, {id(module): name for name, module in training.modules}),
        "random": pack(streams, {}),
        "autocast": call.autocast or call.inner_autocast,
    }


def _write(folder: str, step: int, content: Mapping[str, Any]) -> str:
    """Write a capture whole or not at all. It never replaces a file, as a resumed run repeats steps."""
    import fsspec  # torch depends on it

    is_remote = "://" in folder
    folder = os.path.join(folder if is_remote else os.path.abspath(folder), _FOLDER)
    files = fsspec.url_to_fs(folder)[0] if is_remote else fsspec.filesystem("file")
    files.makedirs(folder, exist_ok=True)
    path, attempt = os.path.join(folder, f"step-{step}.pt"), 1
    while files.exists(path):
        attempt += 1
        path = os.path.join(folder, f"step-{step}-{attempt}.pt")
    with (
        atomically(path) as partial,
        fsspec.open(partial, "wb") if is_remote else open(partial, "wb") as file,
    ):
        torch.save({"format": CAPTURE_FORMAT, "version": VERSION, "step": step, **content}, file)
    return path


def _read(file: IO[bytes], path: str) -> dict[str, Any]:
    """Load a capture without running code from it, and check its format and version."""
    try:
        stored = torch.load(file, map_location="cpu", weights_only=True)
    except MemoryError:
        raise
    except Exception as error:  # torch has no one type for a file that it cannot read
        raise ValueError(f"nanguard: {path!r} is damaged, or is not a capture") from error
    if not is_capture(stored):
        raise ValueError(f"nanguard: {path!r} is not a capture. Those are in {_FOLDER}/, in the log folder")
    if stored.get("version") != VERSION:
        raise ValueError(
            f"nanguard: {path!r} has format version {stored.get('version')!r}, and this release reads "
            f"version {VERSION}. If a newer release wrote it, upgrade nanguard."
        )
    return stored


def load_capture(
    path: str | os.PathLike[str], model: nn.Module | Sequence[nn.Module]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Put the model and the random streams as they were at a captured step, and return its arguments.

    Call the watched function on them next: whatever draws a random number in between changes the step.
    Loading runs no code from the file.

    Args:
        path: The file, which ``Incident.capture`` and the message name. It may be an fsspec URL.
        model: A model that is built as in the run, or a list if several were guarded. It is changed in place.

    Returns:
        The positional and the keyword arguments of the watched function.

    Raises:
        ValueError: If the file is no capture, or is of another model.

    Examples:
        >>> import torch, nanguard
        >>> model = torch.nn.Linear(2, 1)
        >>> optimizer = torch.optim.Adam(model.parameters())
        >>> guard = nanguard.protect(model, optimizer, capture=1)
        >>> guard.watch(lambda x: model(x.log()).mean())(-torch.ones(1, 2)).backward()
        >>> optimizer.step()
        >>> nanguard.load_capture(guard.incidents[0].capture, torch.nn.Linear(2, 1))
        ((tensor([[-1., -1.]]),), {})
    """
    models: list[Any] = list(model) if isinstance(model, list | tuple) else [model]
    if not models or not all(isinstance(each, nn.Module) for each in models):
        raise TypeError(f"nanguard.load_capture: model must be a torch.nn.Module, not {type(model).__name__}")
    path = os.fspath(path)
    if "://" in path:
        import fsspec

        opened = fsspec.open(path, "rb")
    else:
        opened = open(os.path.expanduser(path), "rb")  # noqa: SIM115
    with opened as file:
        stored = _read(file, path)
    modules = named_modules(models)
    devices = (each.device for _, each in named_parameters(modules))
    device = next((each for each in devices if each.type not in ("cpu", "meta")), torch.device("cpu"))
    unpack = Unpacker(dict(reversed(modules)), device)  # a wrapper has the name of what it wraps
    try:
        if mismatches := _mismatches(stored, modules):
            raise ValueError(printable(f"nanguard: {path!r} is of another model: {listed(mismatches, 4)}"))
        args, kwargs = unpack(stored["arguments"])
        streams = unpack(stored["random"])
        _load_state(stored, modules, device)
        _load_autocast(models[0], modules, stored["autocast"], device)
        remarks = [
            *unpack.remarks,
            *_load_random_state(streams, device),
            *_autocast_remarks(stored["autocast"], device),
        ]
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"nanguard: {path!r} is damaged ({error!r})") from error
    for remark in remarks:
        warn("nanguard: in this capture, %s", printable(remark))
    return args, kwargs


def _buffers_of(modules: Modules) -> dict[str, tuple[nn.Module, str]]:
    """Return each buffer's module and its name there, by its full name."""
    return {join(prefix, name): (module, name) for prefix, module in modules for name in own_buffers(module)}


def _mismatches(stored: Mapping[str, Any], modules: Modules) -> list[str]:
    """List how the model differs from the captured one. A buffer may have any shape, as caches grow."""
    ours, theirs = dict(named_parameters(modules)), stored["parameters"]
    held = ours.keys() | _buffers_of(modules).keys()
    found = [f"the model lacks {name}" for name in (*theirs, *stored["buffers"]) if name not in held]
    for name, parameter in ours.items():
        if name not in theirs:
            found.append(f"the capture lacks {name}")
        elif parameter.is_meta or hasattr(parameter, "device_mesh"):
            found.append(f"{name} is sharded or on the meta device")
        elif not nn.parameter.is_lazy(parameter) and parameter.shape != theirs[name].shape:
            found.append(f"{name} is {list(parameter.shape)}, and was {list(theirs[name].shape)}")
    return found


def _load_state(stored: Mapping[str, Any], modules: Modules, device: torch.device) -> None:
    """Put the captured weights, buffers and modes into the model.

    The stored dtypes replace the model's, as an overflow depends on them.
    """
    for name, parameter in named_parameters(modules):
        saved: Tensor = stored["parameters"][name]
        if isinstance(parameter, nn.UninitializedParameter):
            parameter.materialize(saved.shape)
        parameter.grad, parameter.data = None, saved.to(parameter.device)
        parameter.requires_grad_(name not in stored["frozen"])
    for name, (module, key) in _buffers_of(modules).items():
        if name in stored["buffers"]:
            now, buffer = own_buffers(module)[key], stored["buffers"][name]
            own_buffers(module)[key] = (
                buffer if buffer is None else buffer.to(device if now is None else now.device)
            )
    for name, module in modules:
        if not is_wrapper(module):
            module.training = name not in stored["in_eval_mode"]


def _load_random_state(streams: Mapping[str, Any], device: torch.device) -> list[str]:
    """Set the random streams, and return a remark if the step ran on another kind of device."""
    is_same_device = streams["device"] == device.type
    set_random_state(streams, device if is_same_device else None)
    if is_same_device:
        return []
    return [f"the step ran on {streams['device']}, which draws and rounds differently from {device.type}"]


def _autocast_remarks(dtype: torch.dtype | None, device: torch.device) -> list[str]:
    """Return a remark if the step ran under an autocast that is not on now."""
    is_on = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type) == dtype
    if dtype is None or is_on:
        return []
    return [
        f"the call ran under torch.autocast({device.type!r}, {dtype}). "
        "The model now enters that by itself, "
        "but code around it, such as a loss, does not"
    ]


class _Autocast:
    """Runs the outermost call into a model under the autocast of a captured step.

    A framework enters autocast around the watched function, so a bare call of that function would not
    overflow. Inner calls are left alone, since a module may have turned autocast off on purpose.

    Attributes:
        kind: The type of the model's device.
        dtype: That of the latest capture that was loaded, or ``None`` if it ran without autocast.
    """

    def __init__(self) -> None:
        self.kind = "cpu"
        self.dtype: torch.dtype | None = None
        self._thread = threading.local()

    def around(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # In backward, activation checkpointing enters the autocast of the forward by itself.
        if self.dtype is None or vars(self._thread).get("is_inside") or is_in_backward():
            return original(*args, **kwargs)
        with replaced(self._thread, "is_inside", True), torch.autocast(self.kind, self.dtype):
            return original(*args, **kwargs)


_autocasts: weakref.WeakKeyDictionary[nn.Module, _Autocast] = weakref.WeakKeyDictionary()


def _load_autocast(
    model: nn.Module, modules: Modules, dtype: torch.dtype | None, device: torch.device
) -> None:
    """Make the modules run under the step's autocast, or stop that of an earlier capture."""
    if dtype is not None and model not in _autocasts:
        _autocasts[model], patches = _Autocast(), Patches()
        for _, module in modules:
            for name in ("forward", "training_step"):
                if inspect.isfunction(inspect.getattr_static(type(module), name, None)):
                    patches.wrap(module, name, _autocasts[model].around)
    if model in _autocasts:
        _autocasts[model].kind, _autocasts[model].dtype = device.type, dtype
