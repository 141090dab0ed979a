"""Puts a guard on a set of models and optimizers, and takes what an integration has to tell it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import nn

from nanguard._api.guard import GuardCore
from nanguard._core.backward import BackwardHooks
from nanguard._core.clipping import hook_clipping
from nanguard._core.forward import ForwardHooks
from nanguard._core.optimizer import OptimizerHooks, is_guarded
from nanguard._core.step import Supervisor
from nanguard._core.training import Training, unwrap_optimizer
from nanguard._incident import Cause, Refusal, listed
from nanguard._torch.autograd import is_staging
from nanguard._torch.modules import is_a, unwrapped
from nanguard._torch.optim import takes_hooks


def _without_error(clip: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Turn off Fabric's default of raising at a non-finite norm, which would end the run before the skip."""
    return clip(*args, **kwargs | {"error_if_nonfinite": False})


class Attachment:
    """Installs the guard's hooks on models and optimizers. It is freed with the optimizers.

    From then on every step is judged, with no further call. The methods only tell the guard more.

    Attributes:
        patches: Every change to the user's objects. An integration may add its own, which ``close`` undoes.
        is_open: Whether the hooks are on.
        observers: The launcher's functions, each told of an attachment just before it is made.
    """

    observers: ClassVar[list[Callable[..., None]]] = []
    records_losses = False  # an observer sets it to have a plain loop's loss taped from the first step
    is_open = False

    def __init__(
        self,
        core: GuardCore,
        models: Sequence[nn.Module],
        optimizers: Sequence[Any],
        *,
        advice: str,
        follows: Sequence[nn.Module] = (),
        obstacle: str | None = None,
        records_losses: bool = False,
        **parts: Any,
    ) -> None:
        """Attach the guard, or raise a ``Refusal``.

        Args:
            core: The guard's options and records.
            models: The models, with their DDP or FSDP wrappers.
            optimizers: The optimizers, or a framework's proxies for them.
            advice: How to bring one more optimizer under the guard, for the warning about such a one.
            follows: The modules whose forward begins a step.
            obstacle: Why no step can be replayed, if none can.
            records_losses: Whether to tape the loss from the first step, and not after an unexplained one.
            **parts: The keywords of ``Training``.
        """
        training = Training(models, optimizers, **parts)
        for observer in self.observers:
            observer(self, core, models, optimizers)
        if any(map(is_guarded, training.optimizers)):
            raise Refusal("an optimizer twice", "it has a guard already. Call that guard's remove() first")
        self._supervisor = supervisor = Supervisor(
            training, core.options, core.recorder, core.loaders, core.repairer
        )
        self._validation = core.validation
        self.patches, self.is_open = supervisor.patches, True
        try:
            self._hook(advice, follows)
        except BaseException:
            self.close()  # or the optimizers would be left with half a guard
            raise
        if supervisor.diagnoser:
            supervisor.diagnoser.obstacle = obstacle
            if records_losses or self.records_losses:
                supervisor.diagnoser.tapes.enable()
        if training.engine:
            training.engine.mark(skipped=False)

    def _hook(self, advice: str, follows: Sequence[nn.Module]) -> None:
        """Install the hooks on backward, clipping, forward and the step, and on loading and saving."""
        supervisor, training, patches = self._supervisor, self._supervisor.training, self.patches
        self._backwards = BackwardHooks(supervisor)
        self._backwards.sees_clipping = hook_clipping(patches)
        self._forwards = ForwardHooks(supervisor, self._backwards)
        self._forwards.follow(follows)
        self._steps = OptimizerHooks(supervisor, self._forwards, self._backwards, advice)
        for fsdp in training.fsdp1[:1]:  # its method does not use torch's clip functions
            patches.wrap(fsdp, "clip_grad_norm_", self._check_before)
        for proxy in (each for each in training.proxies if is_a(each, "_FabricOptimizer")):
            patches.wrap(vars(proxy)["_strategy"], "clip_gradients_norm", _without_error)
        for model in training.models:
            patches.after_load(model, self._after_load)
            patches.before_state_dict(model, self._before_state_dict)
            if supervisor.options.rollback_every or supervisor.options.rewind:
                patches.before_load(model, supervisor.before_load)
        for optimizer in filter(takes_hooks, training.optimizers):
            patches.on_undo(optimizer.register_load_state_dict_post_hook(self._after_load).remove)
        patches.keep(self)

    def _before_state_dict(self, *_: Any) -> None:
        """Keep the NaN of a batch that the loop has just passed over out of what it saves."""
        self.check_forwards()

    def _after_load(self, *_: Any) -> None:
        self._supervisor.after_load()

    def _check_before(self, clip: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.check_gradients()
        return clip(*args, **kwargs)

    @property
    def is_sharded(self) -> bool:
        return self._supervisor.training.is_sharded

    @property
    def is_deepspeed(self) -> bool:
        return self._supervisor.training.engine is not None

    # Forward

    def call(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        replay: Callable[..., Any] | None = None,
    ) -> Any:
        """Run the function that turns a batch into a loss. Diagnosis runs ``replay`` in its place."""
        if not self.is_open:
            return function(*args, **kwargs)
        if not torch.is_grad_enabled() and self._is_validating():
            return self._validation.call(
                self._supervisor.training.models, function, args, kwargs, replay=replay
            )
        return self._forwards.call(function, args, kwargs, replay)

    def _is_validating(self) -> bool:
        """In training mode, a call without gradients is part of a step, like a cached loss's first pass."""
        training = self._supervisor.training
        trained = (
            model for model in training.models if any(each.requires_grad for each in model.parameters())
        )
        is_in_eval_mode = not all(unwrapped(model).training for model in trained)
        return is_in_eval_mode and not (self._forwards.in_watched_call or is_staging())

    def before_forward(self, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        """Note that a function that cannot be watched is about to run on a batch."""
        self._forwards.note(function, args, {})

    def note_batch(self, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        """Note that such a function is still running, so that its batch counts for one more optimizer."""
        if diagnoser := self._supervisor.diagnoser:
            diagnoser.note_call(function, args, {}, watched=False)

    def undo_non_finite_forward(self) -> None:
        """Take a bad batch back out of the buffers, after a forward whose only purpose is to update them."""
        state = self._supervisor.module_state
        if names := state.non_finite_buffers():
            state.restore(0, only_non_finite=False)
            message = f"a batch outside any step made {listed(names, 3)} non-finite, and was taken back out"
            self._supervisor.recorder.warn("forward only", message)
        state.after_step(0)

    def restore_attributes(self) -> None:
        """Restore the modules' attributes again, as a later hook may have fed them a skipped step's NaN."""
        self._supervisor.module_state.attributes.restore()

    def explain_crash(self, error: BaseException) -> Cause | None:
        """Log the cause of an error that a NaN has led to, and add it to the notes. It asks no other rank."""
        return self._forwards.explain_crash(error)

    def check_forwards(self) -> None:
        """Report the non-finite forwards that no backward has followed, and undo what they did to buffers."""
        if self.is_open:
            self._forwards.check_pending()

    # The gradients

    def use_scaler(self, scaler: Any) -> bool:
        """Set the scaler of the gradients at hand, or ``None``. Return whether it is new to this guard."""
        return self._steps.use_scaler(scaler)

    def check_gradients(self, optimizer: Any = None, is_last: bool = False) -> None:
        """Check each gradient of an optimizer, or of all, before other code clips or edits it.

        ``is_last`` promises that every rank makes this call, and that only the framework's own clipping runs
        between it and the update. The step then does not read the gradients again.
        """
        supervisor, wanted = self._supervisor, unwrap_optimizer(optimizer)
        ours = enumerate(supervisor.training.optimizers)
        indices = [index for index, each in ours if wanted is None or each is wanted]
        if is_last and indices and not self.is_deepspeed:  # whose gradients are not ready before its step
            self._steps.check_early(indices[0])
        else:
            supervisor.preclip_check.check_now(indices)

    # Saving, and the end. With ``together``, every rank is sure to make the call, and all raise.

    def audit(self, together: bool = False) -> None:
        """Raise if the weights, the buffers or the optimizer state are non-finite."""
        self.check_forwards()
        self._supervisor.refuse_to_save(together)

    def audit_failure(self) -> object | None:
        """Audit this rank without recording an incident. ``str()`` of the result names the tensors."""
        self.check_forwards()
        return self._supervisor.audit()

    def before_saving(self, together: bool) -> None:
        """Back up the last good checkpoint and audit. Call it before anything is written or rotated out."""
        supervisor = self._supervisor
        if supervisor.error and not self.is_open:  # a save on that exception, where no rank may wait
            raise supervisor.error
        supervisor.recorder.back_up_checkpoint()
        self.audit(together and self.is_open)  # second, so that no rank writes while the copy is made

    def end_training(self, together: bool) -> None:
        """Roll back or raise if training ends with a non-finite model."""
        self.check_forwards()
        self._supervisor.end_training(together)

    def close(self) -> None:
        """Take every hook off. ``audit`` still works."""
        self.is_open = False
        self.patches.undo()
