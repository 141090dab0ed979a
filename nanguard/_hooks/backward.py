"""Runs the guard's look at the very end of each backward, in a loop that does not call it."""

from __future__ import annotations

from typing import Any

import torch
from torch.autograd import Variable
from torch.utils.hooks import RemovableHandle

from nanguard._guard import Core
from nanguard._measure.ranks import world_size

_queue = Variable._execution_engine.queue_callback
_current_task = torch._C._current_graph_task_id


class AfterBackward:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._hooked: set[int] = set()
        self._queued: set[int] = set()
        self._deferred: list[RemovableHandle] = []
        core.inspector.on_refresh.append(self._hook)
        self._hook()

    def _hook(self) -> None:
        for leaf in self._core.setup.leaves():
            if id(leaf) not in self._hooked:
                self._hooked.add(id(leaf))
                self._core.patches.on_gradient(leaf, self._arrived)

    def _arrived(self, *_: Any) -> None:
        task = _current_task()
        if task not in self._queued and task != -1:
            self._queued.add(task)
            _queue(self._engine_done)

    def _engine_done(self) -> None:
        enclosing = torch._C._current_autograd_node()
        if enclosing is not None and self._defer_to(enclosing):
            return
        if self._core.setup.is_sharded or world_size() > 1:
            _queue(self._look)  # behind the callbacks in which DDP and FSDP finish their reductions
        else:
            self._look()

    def _defer_to(self, node: Any) -> bool:
        """Reentrant checkpointing runs a backward within a backward. Wait for the outer one."""
        handles = [
            following.register_prehook(self._arrived) for following, _ in node.next_functions if following
        ]
        self._deferred += handles
        return bool(handles)

    def _look(self) -> None:
        core = self._core
        self._queued.clear()
        while self._deferred:
            self._deferred.pop().remove()
        core.after_backward()
        if core.setup.is_accumulating():
            core.inspector.mend_alone()
            return
        core.look(mend=False)
        if core.inspector.has_unmended:
            _queue(core.inspector.mend)  # later, so that another guard on this model sees the fault too
