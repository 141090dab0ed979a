"""The capture file: all that it takes to run one bad step again, in another process."""

from __future__ import annotations

import logging
import os
import random
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor, nn

from nanguard._incident import listed, printable
from nanguard._names import is_wrapper, join, named_modules, named_parameters
from nanguard._packing import Unpacker
from nanguard._torch.modules import own_buffers

VERSION = 1
FORMAT = "nanguard capture"
_FOLDER = "nanguard_captures"
Modules = Sequence[tuple[str, nn.Module]]


def write(folder: str, step: int, content: Mapping[str, Any]) -> str:
    """Under a name that is new, as a resumed run repeats steps. The file is whole or absent."""
    import fsspec  # torch depends on it

    is_remote = "://" in folder
    folder = os.path.join(folder if is_remote else os.path.abspath(folder), _FOLDER)
    files = fsspec.url_to_fs(folder)[0] if is_remote else fsspec.filesystem("file")
    files.makedirs(folder, exist_ok=True)
    path, attempt = os.path.join(folder, f"step-{step}.pt"), 1
    while files.exists(path):
        attempt += 1
        path = os.path.join(folder, f"step-{step}-{attempt}.pt")
    partial = f"{path}.{os.getpid()}.partial"
    try:
        with files.open(partial, "wb") as file:
            torch.save({"format": FORMAT, "version": VERSION, "step": step, **content}, file)
            if not is_remote:
                file.flush()
                os.fsync(file.fileno())
        files.mv(partial, path)
    finally:
        with suppress(OSError):
            files.rm_file(partial)
    return path


def _read(file: IO[bytes], path: str) -> dict[str, Any]:
    try:
        stored = torch.load(file, map_location="cpu", weights_only=True)
    except MemoryError:
        raise
    except Exception as error:  # torch has no one type for a file that it cannot read
        raise ValueError(f"nanguard: {path!r} is damaged, or is not a capture") from error
    if not isinstance(stored, dict) or stored.get("format") != FORMAT:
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
    ``model`` is built as in the run, and is a list if several were guarded. The file runs no code.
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
        if misfits := _misfits(stored, modules):
            raise ValueError(printable(f"nanguard: {path!r} is of another model: {listed(misfits, 4)}"))
        args, kwargs = unpack(stored["arguments"])
        streams = unpack(stored["random"])
        _load_state(stored, modules, device)
        remarks = [
            *unpack.remarks,
            *_set_random_state(streams, device),
            *_autocast(stored["autocast"], device),
        ]
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"nanguard: {path!r} is damaged ({error!r})") from error
    for remark in remarks:
        logging.getLogger("nanguard").warning("nanguard: in this capture, %s", printable(remark))
    return args, kwargs


def buffers_of(modules: Modules) -> dict[str, tuple[nn.Module, str]]:
    return {join(prefix, name): (module, name) for prefix, module in modules for name in own_buffers(module)}


def _misfits(stored: Mapping[str, Any], modules: Modules) -> list[str]:
    """A buffer may have any shape: a cache grows."""
    ours, theirs = dict(named_parameters(modules)), stored["parameters"]
    held = ours.keys() | buffers_of(modules).keys()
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
    """The stored dtypes win, as an overflow depends on them."""
    for name, parameter in named_parameters(modules):
        saved: Tensor = stored["parameters"][name]
        if isinstance(parameter, nn.UninitializedParameter):
            parameter.materialize(saved.shape)
        parameter.grad, parameter.data = None, saved.to(parameter.device)
        parameter.requires_grad_(name not in stored["frozen"])
    for name, (module, key) in buffers_of(modules).items():
        if name in stored["buffers"]:
            now, buffer = own_buffers(module)[key], stored["buffers"][name]
            own_buffers(module)[key] = (
                buffer if buffer is None else buffer.to(device if now is None else now.device)
            )
    for name, module in modules:
        if not is_wrapper(module):
            module.training = name not in stored["in_eval_mode"]


def _set_random_state(streams: Mapping[str, Any], device: torch.device) -> list[str]:
    torch.set_rng_state(streams["torch"])
    if "random" in streams:
        random.setstate(streams["random"])
    if "numpy.random" in streams:
        np.random.set_state(streams["numpy.random"])
    if streams["device"] != device.type:
        return [f"the step ran on {streams['device']}, which draws and rounds differently from {device.type}"]
    if streams["on_device"] is not None:
        torch.get_device_module(device).set_rng_state(streams["on_device"], device)
    return []


def _autocast(dtype: torch.dtype | None, device: torch.device) -> list[str]:
    is_on = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type) == dtype
    return [] if dtype is None or is_on else [f"the call ran under torch.autocast({device.type!r}, {dtype})"]
