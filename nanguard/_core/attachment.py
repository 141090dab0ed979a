"""Puts a guard on a set of models and optimizers, and takes what an integration has to tell it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from nanguard._core import backward, clipping, step, wording
from nanguard._core.audit import AuditFailure, Audits, StateStatus
from nanguard._core.buffers import ModuleState
from nanguard._core.extension import Events, Fault, FaultKind, Forward, ValidationStep
from nanguard._core.forward import ForwardHooks
from nanguard._core.guard import GuardState, is_guarded, register
from nanguard._core.guarded_optimizer import GuardedOptimizer, PendingStep, unwrap_optimizer
from nanguard._core.optimizer import OptimizerHooks
from nanguard._core.policy import Decision
from nanguard._core.reports import StepReport
from nanguard._core.scaler import LossScales
from nanguard._core.training import Training
from nanguard._incident import Cause, NonFiniteError, Refusal, listed
from nanguard._patches import Patches, SharedPatch
from nanguard._torch.autograd import is_capturing, is_staging
from nanguard._torch.modules import is_a, unwrapped
from nanguard._torch.optim import takes_hooks

_process_wide = SharedPatch(backward.install, clipping.install)


class Attachment:
    """A guard's hooks on models and optimizers, and the parts that they share.

    Every step is judged from now on, with no further call. The optimizers keep the attachment alive.

    Attributes:
        state: What the guard keeps from run to run.
        training: What is being trained.
        patches: Every change to the user's objects. Others may add their own, which ``close`` undoes.
        events: The extensions that listen to this run.
        buffers: Saves and restores the modules' buffers.
        audits: Finds a state that has gone non-finite.
        loss_scales: Keeps a GradScaler in step with the verdicts.
        obstacle: Why no step can be run again, if none can.
        hides_losses: Whether the loop is known to compute its losses outside any watched function.
        has_stepped: Whether any optimizer has come to a step.
        has_stepped_aside: Whether the guard has left this run for good, and audits nothing either.
        error: The error about a non-finite state, once all ranks have raised one.
        observers: The launcher's functions, each told of an attachment just before it is made.
    """

    observers: ClassVar[list[Callable[..., None]]] = []

    def __init__(
        self,
        state: GuardState,
        models: Sequence[nn.Module],
        optimizers: Sequence[Any],
        *,
        advice: str,
        follows: Sequence[nn.Module] = (),
        obstacle: str | None = None,
        hides_losses: bool = False,
        hides_validation: bool = False,
        **parts: Any,
    ) -> None:
        """Attach the guard, or raise a ``Refusal``.

        Args:
            state: The guard's options and records.
            models: The models, with their DDP or FSDP wrappers.
            optimizers: The optimizers, or a framework's proxies for them.
            advice: How to bring one more optimizer under the guard, for the warning about such a one.
            follows: The modules whose forward begins a step.
            obstacle: As the attribute.
            hides_losses: As the attribute.
            hides_validation: Whether the integration sees no validation step, but only the models' forwards.
            **parts: The keywords of ``Training``.
        """
        self.state, self.obstacle, self.hides_losses = state, obstacle, hides_losses
        self.hides_validation = hides_validation
        self.is_open = self.has_stepped = self.has_stepped_aside = False
        self.error: NonFiniteError | None = None
        self.training = training = Training(models, optimizers, **parts)
        for observer in self.observers:
            observer(self, models, optimizers)
        if any(is_guarded(each.optimizer) for each in training.optimizers):
            raise Refusal("an optimizer twice", "it has a guard already. Call that guard's remove() first")
        for optimizer in training.optimizers:
            optimizer.recent = state.counters.recent_steps(optimizer.number)
        self.patches, self.events, self._on_unreached = Patches(), Events(), Patches()
        self.buffers = self.new_module_state(training.optimizers)
        self.audits = Audits(training, self.buffers, state)
        self.loss_scales = LossScales(training, self.patches)
        self.forwards, self.backwards = ForwardHooks(self), backward.BackwardHooks(self)
        self.optimizer_hooks = OptimizerHooks(self, advice)
        self.is_open = True
        try:
            self._install(follows)
        except BaseException:
            self.close()  # or the optimizers would be left with half a guard
            raise
        state.log.finish_with(self)

    def _install(self, follows: Sequence[nn.Module]) -> None:
        """Hook backward, clipping, forward and the step, and loading and saving. Add the extensions."""
        training, patches = self.training, self.patches
        patches.keep(self)
        patches.on_undo(self._on_unreached.undo)
        register(self)
        _process_wide.use(patches)
        self.forwards.follow(follows)
        self.state.events.attach(self)
        self.optimizer_hooks.install()
        self._hook_unreached()
        for fsdp in training.fsdp1[:1]:  # its method does not use torch's clip functions
            patches.wrap(fsdp, "clip_grad_norm_", self._check_before)
        for model in training.models:
            patches.after_load(model, self._after_load)
            patches.before_state_dict(model, self._before_state_dict)
            if self.events.before_load:
                patches.before_load(model, self._before_load)
        for each in training.optimizers:
            if takes_hooks(each.optimizer):
                patches.on_undo(each.optimizer.register_load_state_dict_post_hook(self._after_load).remove)
            if is_a(each.proxy, "_FabricOptimizer"):
                patches.wrap(vars(each.proxy)["_strategy"], "clip_gradients_norm", _without_error)
        if training.engine:
            training.engine.mark(skipped=False)

    def close(self) -> None:
        """Take every hook off. ``audit`` still works."""
        self.settle()
        self.is_open = False
        self.patches.undo()

    def step_aside(self) -> None:
        """Take every hook off, and leave the run to itself."""
        self.has_stepped_aside = True
        self.close()

    def refuse(self, refusal: Refusal) -> None:
        """Raise a refusal. A guard that the script has not asked for warns and steps aside instead."""
        if self.is_open:
            with self.state.refusing():
                raise refusal
            self.step_aside()

    # Following the model

    def new_module_state(self, optimizers: Sequence[GuardedOptimizer] = ()) -> ModuleState:
        """Return a keeper of the buffers, and of whatever else the extensions save with them."""
        more = [make(self.training) for make in self.state.events.module_state]
        return ModuleState(self.training, self.state.options, optimizers, more)

    def refresh(self) -> None:
        """Look up the modules and parameters again."""
        modules = self.training.module_ids
        self.training.refresh()
        self._hook_unreached()
        if self.training.module_ids != modules:
            self.buffers.follow_new_modules()
        self.events.model_changed()

    def _hook_unreached(self) -> None:
        self._on_unreached.undo()
        for parameter in self.training.unreached.values():
            self._on_unreached.on_gradient(parameter, self._mark_as_reached)

    def _mark_as_reached(self, parameter: Tensor) -> None:
        self.training.unreached.pop(id(parameter), None)

    def _before_load(self) -> None:
        self.events.before_load()

    def _after_load(self, *_: Any) -> None:
        """Note that this rank has loaded a state. The other ranks hear of it at the next step."""
        self.audits.note_load()
        self.error = None
        self.events.after_load()
        self.note_replaced_state()

    def note_replaced_state(self) -> None:
        """Save the buffers anew, as the modules have been given another state."""
        self.buffers.reset()
        self.events.state_replaced()

    # Within a step

    def begin_step(self) -> None:
        """Save the buffers, as a step's first forward is about to run."""
        if self.training.has_other_modules():
            self.refresh()
        for listener in self.events.before_step:
            listener()
        self.buffers.before_forward()
        if self.audits.status is not StateStatus.KNOWN:
            self.audits.check_new_state()

    def before_first_step(self) -> None:
        self.has_stepped = True
        self.training.find_ranks_again()
        self.state.log.is_main = self.training.ranks.is_main
        if warning := wording.about_eps(self.training):
            self.state.log.warn("eps", warning)

    def wants_norm(self) -> bool:
        """Return whether the coming step's gradient norm is needed, and so is worth a slower read."""
        log = self.state.log
        return self.events.need_norms or log.wants_norm or log.backend.is_due(log.counters.steps + 1)

    def discard(self, optimizer: GuardedOptimizer) -> None:
        """Forget what was found in gradients that the loop has zeroed, unless the guard had changed them."""
        clipping.read_norm(self, optimizer)
        self.events.gradients_cleared(optimizer)
        found, earlier = optimizer.step.found, optimizer.step.discarded
        was_changed = found and found.was_clamped
        optimizer.step = PendingStep(discarded=found.after(earlier) if found and was_changed else earlier)

    def restore_buffers(self, optimizer: GuardedOptimizer | None, only_non_finite: bool) -> list[str]:
        """Put the buffers back, and return the names of those whose change could not be undone."""
        lost = self.buffers.restore(optimizer, only_non_finite)
        self.events.after_restore()
        return lost

    # What the integrations tell

    def call(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        replay: Callable[..., Any] | None = None,
    ) -> Any:
        """Run the function that turns a batch into a loss. To run it again, ``replay`` takes its place."""
        if not self.is_open:
            return function(*args, **kwargs)
        if not torch.is_grad_enabled() and self._is_validating():
            validation = ValidationStep(self.training.models, function, (args, kwargs), replay=replay)
            return self.state.validate(validation)
        return self.forwards.call(function, (args, kwargs), replay)

    def _is_validating(self) -> bool:
        """In training mode, a call without gradients is part of a step, like a cached loss's first pass."""
        trained = (each for each in self.training.models if any(p.requires_grad for p in each.parameters()))
        is_in_eval_mode = not all(unwrapped(model).training for model in trained)
        return is_in_eval_mode and not (self.forwards.in_watched_call or is_staging())

    def before_forward(self, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        """Note that a function that cannot be watched is about to run on a batch."""
        if self.is_open:
            self.forwards.note(function, args)

    def note_batch(self, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        """Note that such a function is still running, so that its batch counts for one more optimizer."""
        self.events.before_forward(Forward(function, "inner"), (args, {}))

    def undo_non_finite_forward(self) -> None:
        """Take a bad batch back out of the buffers, after a forward whose only purpose is to update them."""
        if names := self.buffers.non_finite_buffers():
            self.restore_buffers(None, only_non_finite=False)
            message = f"a batch outside any step made {listed(names, 3)} non-finite, and was taken back out"
            self.state.log.warn("forward only", message)
        self.buffers.after_step(None)

    def explain_crash(self, error: BaseException) -> Cause | None:
        """Log the cause of an error that a NaN has led to, and add it to the notes. It asks no other rank."""
        cause: Cause | None = self.events.on_crash(error)
        return cause

    def check_gradients(self, optimizer: Any = None, is_last: bool = False) -> None:
        """Check each gradient of an optimizer, or of all, before other code clips or edits it.

        ``is_last`` promises that every rank makes this call, and that only the framework's own clipping runs
        between it and the update. The step then does not read the gradients again.
        """
        chosen = self.training.optimizers
        if optimizer is not None and not (len(chosen) == 1 and chosen[0].optimizer is optimizer):
            chosen = [each for each in chosen if each.optimizer is unwrap_optimizer(optimizer)]
        if not (is_last and chosen) or self.training.engine:  # whose gradients are not ready before its step
            clipping.check_now(chosen)
        elif not is_capturing():  # which the step refuses
            try:
                step.check_early(self, chosen[0])
            except Refusal as refusal:
                self.refuse(refusal)

    def _check_before(self, clip: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.check_gradients()
        return clip(*args, **kwargs)

    # Audits, saving and the end. With ``together``, every rank is sure to make the call, and all raise.

    def settle(self) -> None:
        """Have the extensions finish with the forwards so far, which no step will follow."""
        if self.is_open:
            self.events.settle()

    def _before_state_dict(self, *_: Any) -> None:
        self.settle()

    def find_non_finite(self, together: bool = False) -> AuditFailure | None:
        """Audit the weights, buffers and optimizer state, and record no incident."""
        if self.has_stepped_aside:
            return None
        if self.is_open:
            self.refresh()
        else:
            self.training.refresh()
        return self.audits.run(together)

    def audit_failure(self, together: bool = False) -> AuditFailure | None:
        """Do the same outside a step."""
        if self.is_open:
            self.events.settle()
            self.events.before_audit()
        return self.find_non_finite(together)

    def audit(self, together: bool = False) -> None:
        """Raise if the weights, the buffers or the optimizer state are non-finite."""
        if failure := self.audit_failure(together):
            shown = self.state.log.shown(max(self.state.counters.steps - 1, 0))
            self._stop(failure, f"the state after step {shown} must not be saved: {failure}", together)

    def before_saving(self, together: bool) -> None:
        """Announce a checkpoint, and audit. Call it before anything is written or rotated out."""
        if self.error and not self.is_open:  # a save on that exception, where no rank may wait
            raise self.error
        self.state.events.before_save()
        self.audit(together and self.is_open)  # second, so that no rank writes while another copies

    def end_training(self, together: bool) -> None:
        """Raise if training ends with a non-finite model, or with one that has hardly learnt."""
        self.audit_final_state(together)
        if self.is_open and (error := self.state.error_if_run_is_lost()):
            raise error

    def audit_final_state(self, together: bool) -> None:
        """If the state is non-finite, go back to a saved one, or raise."""
        if (failure := self.audit_failure(together)) is None:
            return
        optimizer, is_agreed = self.training.optimizers[0], together or self.training.ranks.size == 1
        if failure.reasons == {"optimizer_state"}:  # the model itself can still be used
            self.state.log.console.once("end", f"training has ended with {failure}. Do not resume from it")
        elif is_agreed and step.history_of(self, optimizer, StepReport()).has_saved_state:
            step.act_on_failed_audit(self, optimizer, failure, FaultKind.STATE)
        else:
            self._stop(failure, f"training has ended with {failure}. Use an earlier checkpoint", together)

    def _stop(self, failure: AuditFailure, headline: str, together: bool) -> None:
        log, report = self.state.log, StepReport(audit_failure=failure)
        number = max(log.counters.steps - 1, 0)
        cause = self.events.explain(Fault(FaultKind.STATE, number, report))
        decision = Decision(action="raised")
        incident = wording.incident_of(log, number, report, decision, cause, log.labelled(headline))
        log.report(incident)
        if together:
            self.error = NonFiniteError(incident)
        raise NonFiniteError(incident)


def _without_error(clip: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Turn off Fabric's default of raising at a non-finite norm, which would end the run before the skip."""
    return clip(*args, **kwargs | {"error_if_nonfinite": False})
