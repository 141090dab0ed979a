"""The events that the core announces, and the records that go with them.

A feature is an ``Extension`` that overrides the events that it needs. The core never names one, and calls
only the methods that are overridden, so a feature that is off costs nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor, nn

from nanguard._core.kernels import local
from nanguard._tree import loss_in

if TYPE_CHECKING:
    from nanguard._core.attachment import Attachment
    from nanguard._core.buffers import SavedModuleState
    from nanguard._core.guarded_optimizer import Backward, GuardedOptimizer
    from nanguard._core.policy import Decision, History, Update
    from nanguard._core.reports import RankReport, StepReport
    from nanguard._core.training import Training
    from nanguard._incident import Cause, Incident
    from nanguard._patches import Patches

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
# "watched": a function that returns the loss. "module": the outermost forward of a module that trains.
# "unwatched": a function whose result the guard will not see. "inner": part of a forward that has begun.
# "evaluation": a forward without gradients.
ForwardKind = Literal["watched", "module", "unwatched", "inner", "evaluation"]


class Forward:
    """One call of a function or a module on a batch. It does not keep the batch alive.

    Attributes:
        function: What to call in order to run it again.
        kind: Its part in the step.
        has_run_backward: Whether it has called backward itself.
        kept: What the extension that explains faults has kept of it.
    """

    has_run_backward = False
    kept: Any = None

    def __init__(self, function: Callable[..., Any], kind: ForwardKind) -> None:
        self.function, self.kind = function, kind


class FaultKind(Enum):
    """What is to be explained. All ranks ask about the first two together, and each alone about the rest."""

    STEP = auto()  # a bad step
    UPDATE = auto()  # an audit that has failed right after an update
    STATE = auto()  # any other failed audit
    ERROR = auto()  # an error that a forward has raised
    CRASH = auto()  # an error that was raised anywhere else
    NO_STEP = auto()  # non-finite forwards that no step has judged
    NO_BACKWARD = auto()  # finite forwards that the loop has given up
    NO_LOSS = auto()  # a watched function that has returned nothing
    RESULT = auto()  # a non-finite result of an evaluation


@dataclass(frozen=True)
class Fault:
    """Something that is to be explained.

    Attributes:
        kind: What it is.
        step: The number of the step.
        report: What the ranks have found, for a step or an audit.
        error: The error, if there is one.
        forwards: The forwards that it came from. Without any, they are those of the step.
        models: The models, for an evaluation, which may have no attachment.
        symptom: What was non-finite: a reason as in ``Incident.reasons``, or the name of a result.
        is_decisive: Whether the run ends with it or depends on the answer, so that no effort is spared.
        zeroed: The optimizer of a bad step, if all of its gradients are about to be zeroed.
    """

    kind: FaultKind
    step: int = 0
    report: StepReport | None = None
    error: BaseException | None = None
    forwards: Sequence[Forward] = ()
    models: Sequence[nn.Module] = ()
    symptom: str = "loss"
    is_decisive: bool = False
    zeroed: GuardedOptimizer | None = None


class Extension:
    """A listener whose methods do nothing.

    One that is in ``GuardState.events`` lives as long as the guard, and hears the first group of events. One
    that is in ``Attachment.events`` hears the others. Only the methods marked "all ranks" are sure to be
    called on every rank, and only they may talk to other ranks.

    Attributes:
        needs_norms: Whether every step's gradient norm must be known, which can take a slower read.
    """

    needs_norms = False

    # The guard. These extensions outlive a run, so they must keep no model alive.

    def attach(self, attachment: Attachment) -> None:
        """The guard has been put on models and optimizers. Add a listener to ``attachment.events``."""

    def module_state(self, training: Training) -> SavedModuleState | None:
        """Return more of the modules' state, to be saved and restored with their buffers."""

    def begin_run(self) -> None:
        """Another run begins, with another model. The counts go on."""

    def state_dict(self) -> dict[str, Any]:
        """Return all its keys for the guard's stored state. One whose value is ``None`` is left out."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a stored state. If its keys are damaged, raise and change nothing."""

    def use_models(self, models: Sequence[nn.Module], patches: Patches) -> None:
        """A framework will train or evaluate these models, until ``patches`` is undone."""

    def follow_loader(self, loader: Any) -> None:
        """The loop is about to read from this loader."""

    def stop_following(self) -> None:
        """The loop is done with its loaders."""

    def begin_validation(self) -> None:
        """A pass over validation data begins."""

    def validate(self, step: ValidationStep) -> tuple[Any] | None:
        """Run a validation step, and return its result in a tuple."""

    def find_bad_records(
        self, steps: Sequence[ValidationStep], loader: Hashable, number: int, keeps_size: bool
    ) -> BadRecords | None:
        """Return the records of a loader's batch that would spoil the first of these steps that fails."""

    def is_idle(self, step: ValidationStep) -> bool | None:
        """Return whether a validation step computes nothing from its batch or from a model."""

    def before_evaluation(self, forward: Forward, models: Sequence[nn.Module], arguments: Arguments) -> None:
        """A validation step is about to run."""

    def after_evaluation(self, forward: Forward, is_finite: bool) -> None:
        """It has returned."""

    def end_validation(self, totals: Mapping[str, Any]) -> None:
        """The pass has ended, with these values."""

    def before_save(self) -> None:
        """A checkpoint is about to be written, or older ones rotated out."""

    def after_save(self, path: str, folder: str | None = None, is_part: bool = False) -> None:
        """A checkpoint has been written or resumed from. Copies of it belong in ``folder``, or beside it."""

    # Forward and backward

    def before_step(self) -> None:
        """A step's first forward is about to run, and the buffers have not been saved yet."""

    def before_forward(self, forward: Forward, arguments: Arguments) -> None:
        """A forward is about to run."""

    def after_forward(self, forward: Forward, result: Any) -> None:
        """It has returned."""

    def on_error(self, forward: Forward, error: BaseException) -> Tensor | None:
        """It has raised. For a watched function, a loss that is returned here takes the error's place."""

    def on_crash(self, error: BaseException) -> Cause | None:
        """An error is ending the loop. Return its cause, if known. The guard's extensions hear this too."""

    def losses_of(self, forward: Forward) -> list[Tensor] | None:
        """Return the loss that the loop has computed from a module's result, if that is known."""

    def forget(self, forwards: Sequence[Forward], were_reported: bool) -> None:
        """These forwards will be part of no step."""

    def before_backward(self, backward: Backward) -> None:
        """A backward is about to run, from ``backward.losses``."""

    def after_backward(self, backward: Backward) -> None:
        """It has ended."""

    def gradients_cleared(self, optimizer: GuardedOptimizer) -> None:
        """The loop has zeroed the gradients of ``optimizer.step``, which is about to be forgotten."""

    # The step, in the order of the calls

    def step_with_closure(
        self, optimizer: GuardedOptimizer, closure: Any, run_step: Any
    ) -> tuple[Any] | None:
        """Take over a step that may evaluate its closure many times, and return its result in a tuple."""

    def before_check(self, optimizer: GuardedOptimizer) -> None:
        """Add to ``optimizer.step`` what the step's one read and one sum should take along. All ranks."""

    def rank_report(self, optimizer: GuardedOptimizer, report: RankReport) -> RankReport:
        """Return this rank's report of a suspect step, with more in it."""
        return report

    def review(self, optimizer: GuardedOptimizer, report: StepReport, update: Update) -> StepReport:
        """Return any step's report, with more in it. ``update`` is the verdict so far. All ranks."""
        return report

    def history(self, history: History, report: StepReport) -> History:
        """Return what the policy may know of earlier steps, with more in it."""
        return history

    def after_restore(self) -> None:
        """The buffers have been put back."""

    def explain(self, fault: Fault) -> Cause | None:
        """Return a fault's cause, and change nothing. The guard's own extensions hear this too."""

    def capture(self, fault: Fault) -> str | None:
        """Save a bad step, and return the file's path. All ranks."""

    def act(self, optimizer: GuardedOptimizer, report: StepReport, decision: Decision) -> None:
        """Carry out a decision. A clean step comes here only if some extension reviews. All ranks."""

    def before_stop(self) -> str | None:
        """The run is about to be stopped. Return a sentence to add to the error. All ranks."""

    def after_incident(self, optimizer: GuardedOptimizer, report: StepReport, incident: Incident) -> None:
        """A bad step has been logged, and the run goes on. All ranks."""

    def before_update(self, optimizer: GuardedOptimizer, is_applied: bool) -> None:
        """The verdict is in, and the weights are still those of the step's forwards."""

    def after_update(self, optimizer: GuardedOptimizer, is_applied: bool) -> None:
        """The update has run, or has been left out."""

    def after_step(self, optimizer: GuardedOptimizer) -> None:
        """The step is over."""

    def after_audit(self, optimizer: GuardedOptimizer) -> None:
        """The state after that step has passed a regular audit."""

    # Between steps

    def model_changed(self) -> None:
        """The modules and parameters have been looked up again."""

    def before_load(self) -> None:
        """The loop is about to load a state into a model."""

    def after_load(self) -> None:
        """It has loaded one, into a model or an optimizer."""

    def state_replaced(self) -> None:
        """The modules hold another state, by a load or by an extension, so earlier copies are out of date."""

    def settle(self) -> None:
        """The state is about to be audited, saved or left. No step will follow the forwards so far."""

    def before_audit(self) -> None:
        """The state is about to be audited outside a step."""


@dataclass(frozen=True)
class ValidationStep:
    """A call that validates one batch.

    Attributes:
        models: The models that it runs.
        function: What to call.
        arguments: Its ``(args, kwargs)``.
        results: Picks the values to check, by name, from what it returns. By default that is its loss.
        replay: What to call in its place, in order to run it again.
    """

    models: Sequence[nn.Module]
    function: Callable[..., Any]
    arguments: Arguments
    results: Callable[[Any], Mapping[str, Any]] | None = None
    replay: Callable[..., Any] | None = None

    def results_in(self, returned: Any) -> dict[str, Tensor]:
        return floating(self.results(returned) if self.results else {"loss": loss_in(returned)})


def floating(results: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return the floating-point results as this rank's tensors. Floats, which no trace follows, come last."""
    tensors = {name: each for name, each in results.items() if isinstance(each, Tensor)}
    return {name: local(each.detach()) for name, each in tensors.items() if each.is_floating_point()} | {
        name: torch.tensor(each, dtype=torch.float64, device="cpu")
        for name, each in results.items()
        if isinstance(each, float)
    }


@dataclass(frozen=True)
class BadRecords:
    """The records of a validation batch that are proved to make results non-finite.

    Attributes:
        step: The step that shows it.
        bad: Those results.
        rows: The records' rows.
        size: How many records the batch has.
        sound: The step's arguments without them. If no row is left, their bad values are filled in.
    """

    step: ValidationStep
    bad: Mapping[str, Tensor]
    rows: tuple[int, ...]
    size: int
    sound: Arguments


class Listeners(tuple[Callable[..., Any], ...]):
    """The methods that hear one event. A call goes to each in turn, until one returns an answer.

    A clean step loops over them itself, which saves it that call.
    """

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for listener in self:
            if (answer := listener(*args, **kwargs)) is not None:
                return answer
        return None


_EVENTS = {name: method for name, method in vars(Extension).items() if callable(method)}


class Events:
    """Has the ``Listeners`` of each event as an attribute of the event's name.

    Attributes:
        extensions: Those that listen, in the order in which they are called.
        need_norms: Whether any of them needs every step's gradient norm.
    """

    def __init__(self) -> None:
        self.extensions: list[Extension] = []
        self.need_norms = False
        vars(self).update(dict.fromkeys(_EVENTS, Listeners()))

    def add(self, extension: Extension) -> None:
        self.extensions.append(extension)
        self._list_listeners(extension)

    def remove(self, extension: Extension) -> None:
        self.extensions.remove(extension)
        self._list_listeners(extension)

    def _list_listeners(self, changed: Extension) -> None:
        self.need_norms = any(each.needs_norms for each in self.extensions)
        for name in _EVENTS:
            if _overrides(changed, name):
                listeners = (getattr(each, name) for each in self.extensions if _overrides(each, name))
                setattr(self, name, Listeners(listeners))

    if TYPE_CHECKING:

        def __getattr__(self, event: str) -> Listeners: ...


def _overrides(extension: Extension, event: str) -> bool:
    return getattr(type(extension), event) is not _EVENTS[event]


class ForEachAttachment(Extension):
    """Gives each attachment a listener of its own, for a feature that remembers nothing beyond it."""

    def __init__(self, make: Callable[[Attachment], Extension]) -> None:
        self._make = make

    def attach(self, attachment: Attachment) -> None:
        attachment.events.add(self._make(attachment))
