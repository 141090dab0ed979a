"""The guard on one set of models and optimizers: a supervisor, its hooks, and what a way in may tell them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from nanguard._adapter.guard import GuardCore
from nanguard._hooks.backward import BackwardHooks
from nanguard._hooks.clipping import trip_on_clipping
from nanguard._hooks.forward import ForwardHooks
from nanguard._hooks.optimizer import OptimizerHooks, is_guarded
from nanguard._incident import Cause, Refusal, listed
from nanguard._supervisor import Supervisor
from nanguard._torch.autograd import is_staging
from nanguard._torch.modules import unwrapped
from nanguard._torch.optim import takes_hooks
from nanguard._training import Setup, unwrap_optimizer


class Attachment:
    """The optimizers keep it alive, so it goes when they do, and no sooner. Every step is judged unasked."""

    # A launcher's. Each is told the first four arguments of every one that is about to be made.
    observers: ClassVar[list[Callable[..., None]]] = []
    is_open = False  # until it is made, which may be refused

    def __init__(
        self,
        core: GuardCore,
        models: Sequence[nn.Module],
        optimizers: Sequence[Any],
        *,
        advice: str,
        follows: Sequence[nn.Module] = (),
        announces_backwards: bool = False,
        obstacle: str | None = None,
        **parts: Any,
    ) -> None:
        """``advice`` says how to bring another optimizer under the guard, and ``obstacle`` why no step can be
        replayed. The forwards of ``follows`` begin a step. ``parts`` are the keywords of ``Setup``.
        """
        setup = Setup(models, optimizers, **parts)
        for observer in self.observers:
            observer(self, core, models, optimizers)
        if any(map(is_guarded, setup.optimizers)):
            raise Refusal("an optimizer twice", "it has a guard already. Call that guard's remove() first")
        self._supervisor = supervisor = Supervisor(setup, core.options, core.recorder, core.loaders)
        self._validation = core.validation
        self.patches = supervisor.patches  # a way in may add its own, which ``close`` undoes too
        self.is_open = True
        try:
            self._hook(advice, follows, announces_backwards)
        except BaseException:
            self.close()  # or the optimizers would be left with half a guard
            raise
        if supervisor.diagnoser:
            supervisor.diagnoser.obstacle = obstacle
        if setup.engine:
            setup.engine.mark(skipped=False)

    def _hook(self, advice: str, follows: Sequence[nn.Module], announces_backwards: bool) -> None:
        supervisor, setup, patches = self._supervisor, self._supervisor.setup, self.patches
        self._backwards = BackwardHooks(supervisor, hooks_parameters=not announces_backwards)
        self._forwards = ForwardHooks(supervisor, self._backwards)
        self._forwards.follow(follows)
        self._gate = OptimizerHooks(supervisor, self._forwards, self._backwards, advice)
        trip_on_clipping(patches)
        for fsdp in setup.fsdp1[:1]:  # its method does not use torch's functions
            patches.wrap(fsdp, "clip_grad_norm_", self._look_before)
        for model in setup.models:
            patches.after_load(model, self._after_load)
            if supervisor.options.rollback_every or supervisor.options.rewind:
                patches.before_load(model, self._before_load)
        for optimizer in filter(takes_hooks, setup.optimizers):
            patches.on_undo(optimizer.register_load_state_dict_post_hook(self._after_load).remove)
        patches.keep(self)

    def _before_load(self, *_: Any) -> None:
        self._supervisor.before_load()

    def _after_load(self, *_: Any) -> None:
        self._supervisor.state_was_loaded()

    @property
    def is_sharded(self) -> bool:
        return self._supervisor.setup.is_sharded

    @property
    def is_deepspeed(self) -> bool:
        return self._supervisor.setup.engine is not None

    def call(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        replay: Callable[..., Any] | None = None,
    ) -> Any:
        """Run the function that turns a batch into a loss. ``replay`` stands in for it in a diagnosis."""
        if not self.is_open:
            return function(*args, **kwargs)
        if not torch.is_grad_enabled() and self._is_validating():
            return self._validation.call(self._supervisor.setup.models, function, args, kwargs, replay=replay)
        return self._forwards.call(function, args, kwargs, replay)

    def _is_validating(self) -> bool:
        """In training mode, a pass without gradients is part of a step, like a cached loss's first."""
        setup = self._supervisor.setup
        trained = (model for model in setup.models if any(each.requires_grad for each in model.parameters()))
        is_in_eval_mode = not all(unwrapped(model).training for model in trained)
        return is_in_eval_mode and not (self._forwards.in_watched_call or is_staging())

    def before_forward(self, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        """A function that cannot be watched is about to run on a batch."""
        self._forwards.note(function, args, {})

    def note_batch(self, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        """That function is still running, and its batch may be behind one more optimizer's step."""
        if diagnoser := self._supervisor.diagnoser:
            diagnoser.note_call(function, args, {}, watched=False)

    def backward(self, loss: Tensor, is_the_steps: bool = False) -> AbstractContextManager[None]:
        """Around a backward. ``is_the_steps`` makes the loss count even if it reaches no parameter."""
        return self._backwards.announced(loss, is_the_steps)

    def expect_backward(self, loss: Tensor) -> None:
        """The loss counts for the steps that its backward reaches, if one comes."""
        self._backwards.expect(loss)

    def use_scaler(self, scaler: Any) -> bool:
        """The scaler of the gradients at hand, or ``None``. Returns whether it is new to this guard."""
        return self._gate.use_scaler(scaler)

    def look(self, optimizer: Any = None) -> None:
        """Code that the guard cannot see into may be about to clip. It involves no other rank."""
        ours = enumerate(self._supervisor.setup.optimizers)
        wanted = unwrap_optimizer(optimizer)
        self._supervisor.preclip_check.look_at(
            index for index, each in ours if wanted is None or each is wanted
        )

    def _look_before(self, clip: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.look()
        return clip(*args, **kwargs)

    def undo_forward_if_spoiled(self) -> None:
        """After a forward that leads to no step, but whose buffers are kept."""
        buffers = self._supervisor.module_state
        if spoiled := buffers.spoiled():
            buffers.restore(0, only_non_finite=False)
            message = f"a batch outside any step made {listed(spoiled, 3)} non-finite, and was taken back out"
            self._supervisor.recorder.warn("forward only", message)
        buffers.after_step(0)

    def mend_carried_state(self) -> None:
        """The framework's later hooks may have fed a skipped step's NaN to the modules' metrics."""
        self._supervisor.module_state.mend_carried()

    def audit(self, together: bool = False) -> None:
        """Raise if the state is poisoned. ``together`` is for calls that every rank is sure to make."""
        self._supervisor.refuse_to_save(together)

    def before_saving(self, together: bool) -> None:
        """Back up the last good checkpoint and audit. Call it before anything is written or rotated out."""
        supervisor = self._supervisor
        if supervisor.error and not self.is_open:  # a save on that exception, where no rank may wait
            raise supervisor.error
        supervisor.recorder.back_up_checkpoint()
        self.audit(together and self.is_open)  # second, so that no rank writes while the copy is made

    def explain_crash(self, error: BaseException) -> Cause | None:
        """For an error that ends the process. It involves no other rank."""
        return self._forwards.explain_crash(error)

    def damage(self) -> object | None:
        """Audit this rank without recording an incident. ``str()`` of the result names the tensors."""
        return self._supervisor.damage()

    def end_training(self, together: bool) -> None:
        """Roll back or raise if training ends with a poisoned model. ``together`` is as for ``audit``."""
        self._supervisor.end_training(together)

    def close(self) -> None:
        """Take every hook off. ``audit`` still works."""
        self.is_open = False
        self.patches.undo()
