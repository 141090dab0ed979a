"""Has all ranks run a bad step of a sharded model again, under the live tracer.

It is a second real forward and backward, through the real wrappers, whose gradients the skip then zeroes.
Unlike a replay it cannot be aborted, as a rank that left early would leave the others in a collective. So
each rank looks for obstacles beforehand, and all go by one vote.
"""

from __future__ import annotations

import inspect
import re
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from types import FrameType
from typing import Any

from torch import nn

from nanguard._core.kernels import local
from nanguard._core.training import Training
from nanguard._diagnosis import hardware, hints
from nanguard._diagnosis._internals.dispatch import unobserved
from nanguard._diagnosis._internals.function_mode import OnResult, written_by
from nanguard._diagnosis._internals.groups import have_all_reached, keeps_whole_gradients
from nanguard._diagnosis.batch import inputs, named_tensors, row_count
from nanguard._diagnosis.calls import Call, fresh_copy
from nanguard._diagnosis.errors import ReplayAborted, describe_failure
from nanguard._diagnosis.find_cause import Context, find_cause
from nanguard._diagnosis.replay.bytecode import with_helpers
from nanguard._diagnosis.replay.containment import UndoingTracer
from nanguard._diagnosis.replay.python_state import PythonStateSaver, SavedObject
from nanguard._diagnosis.replay.run import Symptom, reaches_older_graph
from nanguard._diagnosis.replay.sandbox import sandbox
from nanguard._diagnosis.trace.live import LiveTracer
from nanguard._diagnosis.trace.provenance import Op, call_outermost
from nanguard._incident import Cause
from nanguard._owners import Owner, owner_of
from nanguard._torch import fsdp
from nanguard._torch.autograd import leaves_behind
from nanguard._torch.distributed import collectives_so_far, world_size
from nanguard._torch.frames import innermost, source_of
from nanguard._torch.modules import is_wrapper, own_parameters
from nanguard._tree import loss_in, rebuild_batch, tensors_in

# The code that moves the shards. Its state is as before once a backward has ended, and must be left to it.
_SHARDING = ("torch.distributed", "deepspeed")
# Names by which a script's code reaches out of the process.
_WRITES = re.compile(
    r"save(fig|txt|_file|_image|z.*)?|dump|(im)?write.*|to(_csv|file)|add_(scalar|histogram|image|text)s?"
    r"|put|send(all)?|execute.*|system|Popen|Thread|wandb|mlflow|experiment|log_metrics?"
)
_LAST = 1 << 62  # later than any op of a step


def rerun_together(
    calls: Sequence[Call], first: int, symptom: Symptom, context: Context, unknown: Mapping[int, Cause]
) -> dict[int, Cause]:
    """Run the step's calls again, from number ``first`` on, until one shows a fault. All ranks must call it.

    Return the causes by rank. Where nothing is found, they are the ``unknown`` ones, with the reason.
    """
    training, history = context.training, context.history
    if not training.is_sharded or {"loss", "gradients"}.isdisjoint(symptom.reasons):
        return dict(unknown)
    # A part of a model cannot gather its weights by itself.
    calls = [call for call in calls if call.watched or call.function in training.models]
    try:
        obstacle = history.rerun_obstacle or context.obstacle or _obstacle(training, calls, symptom)
    except Exception as error:
        obstacle = describe_failure(error)
    kinds = tuple(-1 if call.watched else training.models.index(call.function) for call in calls)  # type: ignore[arg-type]
    bad = {at for at, call in enumerate(calls) if call.has_nonfinite_loss()}
    lost = {at for at, call in enumerate(calls) if call.obstacle or not call.is_intact()}
    obstacles, every_kinds, every_bad, every_lost = zip(
        *training.ranks.gather((obstacle, kinds, bad, lost)).values(), strict=True
    )
    obstacle = next(filter(None, obstacles), None)
    if len(set(every_kinds)) > 1:
        obstacle = "the ranks have run different forwards"
    order = sorted(set().union(*every_bad))[:1] or sorted(range(len(calls)), key=lambda at: at < first)
    for at in () if obstacle else order:
        if any(at in each for each in every_lost):
            continue
        history.budget.spend(1)
        found = training.ranks.gather(_rerun(calls[at], symptom, context))
        # A value that came from another rank looks new where it arrives, but later than where it was made.
        times = {rank: when for rank, (cause, when, _) in found.items() if cause}
        causes = {rank: found[rank][0] for rank, when in times.items() if when == min(times.values())}
        obstacle = history.rerun_obstacle = next(filter(None, (each for *_, each in found.values())), None)
        if causes or obstacle:
            unknown = {rank: cause for rank, cause in causes.items() if cause} or unknown
            break
    note = f"the ranks do not run a step again together, as {obstacle}"
    return {rank: hints.with_note(cause, note) if obstacle else cause for rank, cause in unknown.items()}


def _obstacle(training: Training, calls: Sequence[Call], symptom: Symptom) -> str | None:
    """Return why a rerun could hang the run or change it, as far as this rank can tell beforehand."""
    if training.ranks.size != world_size() or training.ddp:
        return "they are not all of the job, or also use DDP"
    if len(training.optimizers) > 1 or (
        not training.engine and any(p.requires_grad for p in training.unheld)
    ):
        return "not all of the model's gradients are zeroed"
    if not training.engine and (
        training.is_reducing() or keeps_whole_gradients(training.fsdp1, training.fsdp2)
    ):
        return "FSDP would keep its gradients for the next step"
    if sys.getprofile() is not None:
        return "a profiler is running"
    if training.is_compiled() and not symptom.is_final:
        return "eager code may need more memory than the compiled model"
    if any(isinstance(each, Iterator) for call in calls for each in call.arguments[0]):
        return "the step fetches its own batches"
    modules = [module for _, module in training.modules]
    starts = [*{call.function for call in calls}, *{type(module).forward for module in modules}]
    reached: list[Any] = []
    for function, owner in with_helpers(starts, modules):
        if owner is Owner.SCRIPT:
            names, variables = function.__code__.co_names, inspect.getclosurevars(function)
            if name := next(filter(_WRITES.fullmatch, names), None):
                return f"the step may call {name}, which could not be undone"
            reached += [*variables.nonlocals.values(), *variables.globals.values()]
            reached += [vars(module)[name] for module in modules for name in vars(module).keys() & names]
    _Tracer(training)  # a torch that lacks what it needs fails now, before the vote
    saver = _Saver(training)
    saver.save_roots(reached)
    return saver.lapse


def _rerun(call: Call, symptom: Symptom, context: Context) -> tuple[Cause | None, int, str | None]:
    """Run one call again. Return this rank's cause, when its trace met that, and what went wrong."""
    training, buffers = context.training, context.buffers.before_step() if context.buffers else ()
    tracer, saver, failure = _Tracer(training), _Saver(training), None
    arguments = rebuild_batch(call.arguments, fresh_copy)
    tracer.row_count = row_count(arguments)
    tracer.safely(tracer.note_made, Op("clone", False), [tensor for _, tensor in inputs(arguments)])
    tracer.safely(tracer.label_inputs, inputs(arguments))
    whole = [(slot, saved) for slot, saved in buffers if not hasattr(saved.tensor, "device_mesh")]
    given = (*arguments[0], *arguments[1].values())
    with sandbox(training, whole, tracer, saver, call.function, given) as box:
        try:
            failure = _forward_and_backward(call, arguments, training, tracer, saver)
        except Exception as error:  # such as for want of a context that the loop enters, or of memory
            place = innermost(error)
            key = f"nanguard/{type(error).__name__}/{place and place.tb_lineno}/{collectives_so_far()}"
            if not have_all_reached(key):
                note = "nanguard: raised while a bad step was run again, which diagnose=False turns off"
                vars(error).setdefault("__notes__", []).append(note)
                raise
            failure, tracer.failed = describe_failure(error), True
            for module in training.fsdp2:
                with suppress(AttributeError, RuntimeError):  # an older torch, or no root
                    module.reset_iter_state()  # type: ignore[operator]
    failure = failure or saver.lapse
    if source := tracer.guilty_source():
        cause = hints.if_known(find_cause([call], symptom, replace(context, rerun=tracer)).cause)
        return cause, tracer.found_at.get(source, 0), failure
    may_differ = failure or tracer.failed or box.changed_state or box.streams_drawn - call.random.slow.keys()
    if call.has_nonfinite_loss() and not (tracer.at_loss or may_differ or training.is_compiled()):
        return hardware.not_repeated(training, was_in_loss=True), _LAST, None
    return None, 0, failure


def _forward_and_backward(
    call: Call, arguments: Any, training: Training, tracer: _Tracer, saver: _Saver
) -> str | None:
    """Run a call and its backward under the tracer. Return the reason, if the backward had to be left out."""
    with ExitStack() as stack:
        stack.enter_context(saver.following())
        stack.callback(tracer.listener.turn_off)
        tracer.safely(tracer.listener.turn_on)
        with call.conditions():
            result = call_outermost(call.function, *arguments)
        loss = loss_in(result)
        is_loss = loss is not None and (call.watched or loss.ndim == 0)
        outputs = [loss] if is_loss and loss is not None else [each for _, each in named_tensors(result)]
        tracer.note_loss(outputs)
        outputs = [each for each in outputs if each.requires_grad]
        with unobserved():
            is_whole = bool(outputs) and not reaches_older_graph(outputs, tracer.first_node)
            if not all(training.ranks.gather(is_whole).values()):
                return "a part of the step's graph was made before its forward"
            ours = set(map(id, training.leaves()))
            for leaf in leaves_behind(outputs):
                if id(leaf) not in ours:  # another model's gradient, which no skip will zero
                    stack.callback(setattr, leaf, "grad", leaf.grad)
                    leaf.grad = None
        total = sum(each.sum() for each in outputs)
        (training.engine.engine.backward if training.engine else lambda each: each.backward())(total)
    return None


def _works_for_the_user(frame: FrameType) -> bool:
    """Return whether the user's code, and not the sharding's, is the nearest on a frame's stack."""
    for each, _ in traceback.walk_stack(frame):
        if (is_user := owner_of(each).is_user) or source_of(each).startswith(_SHARDING):
            return is_user
    return False


class _Tracer(LiveTracer, UndoingTracer):
    """A live tracer that also saves the older tensors that the step writes to."""

    def before_call(self, func: Any, args: Any, kwargs: dict[str, Any], frame: FrameType) -> OnResult:
        if (written := written_by(func, args, kwargs)) is not None and _works_for_the_user(frame):
            for target in tensors_in(written):
                with suppress(Exception), unobserved():  # no memory is left for the copy
                    self._save(local(target).detach())
        return super().before_call(func, args, kwargs, frame)


class _Saver(PythonStateSaver):
    """Saves what a replay's saver does, but for the state of the sharding, and never aborts.

    Attributes:
        lapse: Why it would have aborted, if it would.
    """

    def __init__(self, training: Training) -> None:
        super().__init__(training.device.type)
        self.lapse: str | None = None
        self._guarded = {id(module) for _, module in training.modules}
        self._tables: set[int] = set()  # of the modules' parameters, in which FSDP swaps them

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        if event != "c_return" and not source_of(frame).startswith(_SHARDING):
            try:
                super()._on_event(frame, event, argument)
            except (ReplayAborted, Exception) as reason:
                if _works_for_the_user(frame):
                    self.lapse = self.lapse or str(reason)

    def _follow_on(self, frame: FrameType) -> None:
        """The hook has not raised, and so is still set."""

    def _save(self, value: Any) -> SavedObject:
        if isinstance(value, nn.Module):
            self._tables.add(id(own_parameters(value)))
            # Another model's module is first met in the middle of its forward, with its weights gathered.
            is_left = is_wrapper(value) or (fsdp.is_managed(value) and id(value) not in self._guarded)
        else:
            is_left = isinstance(value, nn.Parameter) or str(type(value).__module__).startswith(_SHARDING)
        if not is_left and id(value) not in self._tables:
            try:
                return super()._save(value)
            except ReplayAborted as reason:
                self.lapse = self.lapse or str(reason)
        return self._saved.setdefault(id(value), SavedObject())
