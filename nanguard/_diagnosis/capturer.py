"""Saves a bad step, from the rank that holds the guilty call."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from nanguard import _capture
from nanguard._diagnosis import shards
from nanguard._diagnosis.call import Call
from nanguard._names import is_wrapper, named_parameters
from nanguard._packing import pack, plain
from nanguard._record.recorder import Recorder
from nanguard._restore.buffers import Buffers
from nanguard._restore.copies import Key
from nanguard._setup import Setup
from nanguard._torch.modules import own_buffers


def _guilty(calls: Sequence[Call], takes_forwards: bool) -> Call | None:
    """Of a step's micro-batches, the one that is known to bring the fault back."""
    blamed = [call for call in calls if call.is_guilty]
    blamed = blamed or [call for call in calls if call.has_nonfinite_loss()]
    call = blamed[0] if blamed else calls[0] if len(calls) == 1 else None
    return (
        call
        if call and (call.watched or takes_forwards) and call.is_intact() and not call.was_let_go
        else None
    )


def capture(
    setup: Setup,
    buffers: Buffers,
    recorder: Recorder,
    calls: Sequence[Call],
    at_fault: Collection[int],
    step: int,
) -> str | None:
    """Every rank must call it, before the update, and all get the path."""
    ranks, call, folder, path = setup.ranks, None, None, None
    with recorder.surviving("save a capture"):
        # A launched script can watch nothing, so its model's forward has to do.
        call = _guilty(calls, takes_forwards=recorder.launchers_folder is not None)
        folder = recorder.folder() if recorder.is_main else None
    # A rank that is not known to be at fault may hold a healthy batch.
    claim = call and (call.is_guilty + (ranks.rank in at_fault or ranks.size == 1))
    claims = ranks.gather((claim or 0, folder, not setup.is_sharded or _can_gather(setup)))
    writer = max(claims, key=lambda rank: claims[rank][0])
    if not claims[writer][0]:
        recorder.warn(
            "no call", f"step {step} is not captured, as no one watched call is known to be behind it"
        )
        return None
    recorder.captures += 1
    if not all(is_whole for _, _, is_whole in claims.values()):
        recorder.warn("no weights", f"step {step} is not captured, as its sharded weights cannot be gathered")
        return None
    with recorder.surviving("save a capture"), ExitStack() as stack:
        if setup.is_sharded:
            stack.enter_context(shards.gathered(setup))
        if call and ranks.rank == writer:
            folder = next((folder for _, folder, _ in claims.values() if folder), ".")
            path = _capture.write(folder, step, _content(setup, buffers, call))
    return ranks.gather(path)[writer]


def _can_gather(setup: Setup) -> bool:
    if setup.engine:  # below ZeRO 3 the weights are whole
        return not any(hasattr(parameter, "ds_tensor") for parameter in setup.parameters)
    return bool(setup.fsdp1 or setup.fsdp2) and shards.has_room(setup)


def _content(setup: Setup, buffers: Buffers, call: Call) -> dict[str, Any]:
    parameters = [(name, p) for name, p in named_parameters(setup.modules) if not nn.parameter.is_lazy(p)]
    before = {key: saved.value for key, saved in buffers.before_step(0)}
    held = {
        name: before.get(Key(module, key), own_buffers(module)[key])
        for name, (module, key) in _capture.buffers_of(setup.modules).items()
    }
    if any(hasattr(each, "device_mesh") for each in (*dict(parameters).values(), *held.values())):
        raise RuntimeError("a tensor-parallel model cannot be gathered")
    streams = {"device": call.device.type, **call.random.by_stream()}
    return {
        "parameters": {name: plain(parameter) for name, parameter in parameters},
        "frozen": [name for name, parameter in parameters if not parameter.requires_grad],
        "buffers": {name: plain(each) if isinstance(each, Tensor) else None for name, each in held.items()},
        "in_eval_mode": [name for name, m in setup.modules if not (m.training or is_wrapper(m))],
        "arguments": pack(call.arguments, {id(module): name for name, module in setup.modules}),
        "random": pack(streams, {}),
        "autocast": call.autocast,
    }
