"""What a guard keeps from one run to the next, and the list of the guards that are on in this process."""

from __future__ import annotations

import json
import os
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from enum import Enum, auto
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nanguard._atomic import atomically
from nanguard._core.extension import Events, ValidationStep
from nanguard._core.guarded_optimizer import GuardedOptimizer, unwrap_optimizer
from nanguard._core.policy import CLEAN, Decision
from nanguard._core.reports import StepReport
from nanguard._incident import Incident, NonFiniteError, Refusal
from nanguard._log.log import Log
from nanguard._options import Options

if TYPE_CHECKING:
    from nanguard._core.attachment import Attachment

STATE_VERSION = 1
STATE_FILE = "nanguard_state.json"
_open: dict[int, weakref.ref[Attachment]] = {}


def register(attachment: Attachment) -> None:
    """List an attachment until it is closed or freed. The process-wide patches serve those on the list."""
    key = id(attachment)
    _open[key] = weakref.ref(attachment, lambda _: _open.pop(key, None))
    attachment.patches.on_undo(lambda: _open.pop(key, None))


def open_attachments() -> list[Attachment]:
    """List the attachments that are on, oldest first."""
    found = []
    for reference in tuple(_open.values()):  # a copy, as the garbage collector may take one out meanwhile
        if attachment := reference():
            found.append(attachment)
    return found


def is_guarded(optimizer: Any) -> bool:
    inner = unwrap_optimizer(optimizer)
    return any(each.optimizer is inner for guard in open_attachments() for each in guard.training.optimizers)


class Origin(Enum):
    """Who has made a guard. That decides which advice fits, and whether the guard may refuse a run."""

    PROTECT = auto()  # the script, for a loop of its own
    FRAMEWORK = auto()  # the script, as a callback or a plugin
    LAUNCHER = auto()  # the script has not asked for it, and has no guard object


class GuardState:
    """The parts of a guard that outlive any one run, and that hold no model.

    Attributes:
        options: What the user asked for.
        origin: Who has made the guard.
        log: Prints and writes the incidents and the counts.
        counters: The counts.
        decision: What was done about the latest step.
        events: The extensions that live as long as the guard.
    """

    def __init__(self, options: Options, origin: Origin) -> None:
        self.options, self.origin = options, origin
        self.log = Log(options, script_has_guard=origin is not Origin.LAUNCHER)
        self.counters = self.log.counters
        self.decision: Decision = CLEAN
        self.events = Events()
        self._unclaimed: dict[str, Any] = {}  # stored keys of extensions that are off
        self._loaded_at: int | None = None

    @property
    def step_was_skipped(self) -> bool:
        """Whether the latest step left the weights without its update, also by a GradScaler's overflow."""
        return self.decision.update != "apply"

    def count(self, optimizer: GuardedOptimizer, report: StepReport, decision: Decision) -> None:
        """Count what was done about a step, or about a failed audit."""
        counters = self.counters
        counters.scaler_overflows += decision.update == "leave_to_scaler"
        counters.rollbacks += decision.action == "rolled_back"
        if report.reasons and decision.action:
            counters.bad_steps += 1
            counters.zeroed_steps += decision.action == "zeroed"
            counters.dropped_batches += report.dropped if decision.update == "apply" else 0
            counters.skipped_steps += decision.action in ("skipped", "rolled_back")
            if decision.action == "rolled_back" or (decision.is_lost and decision.action != "raised"):
                counters.lost_in_run += 1
                optimizer.recent.note_lost(remembers=2 * (self.options.patience or 0))
            counters.count_parameters(report.parameters, len(report.parameters) < report.gradients)

    @contextmanager
    def refusing(self, only_the_option: bool = False) -> Iterator[None]:
        """Turn a ``Refusal`` in the block into one warning, if the script has not asked for this guard."""
        try:
            yield
        except Refusal as refusal:
            if self.origin is not Origin.LAUNCHER:
                raise
            what = "the option is turned off" if only_the_option else "the run goes on with no guard"
            message = f"cannot guard {refusal.what}, so {what}: {refusal.reason}"
            self.log.warn(message, message)

    def validate(self, step: ValidationStep) -> Any:
        """Run a validation step, through the extension that checks those, if there is one."""
        args, kwargs = step.arguments
        return (self.events.validate(step) or (step.function(*args, **kwargs),))[0]

    def begin_run(self) -> None:
        """Go on counting, but forget what was learnt of an earlier run. A resume then loads its own."""
        self.counters.forget_recent_steps()
        self.log.begin_run()
        if self._loaded_at != self.counters.steps:  # a state that was loaded for the coming run is not stale
            self._unclaimed = {}
            self.counters.begin_run()
            self.events.begin_run()

    def error_if_run_is_lost(self) -> NonFiniteError | None:
        """Log and return the error for a run that has ended with nearly all of its steps lost."""
        counters, log = self.counters, self.log
        if not (self.options.patience and counters.has_lost_the_run):
            return None
        causes = [
            each.cause for each in log.incidents if each.cause and each.reasons and each.action != "noted"
        ]
        cause = next((each for each in reversed(causes) if each.phase), causes[-1] if causes else None)
        lost = f"{counters.lost_in_run} of its {counters.steps_in_run} steps"
        headline = log.labelled(f"training has ended with {lost} lost, so the model has hardly learnt")
        log.report(
            incident := Incident(step=counters.steps - 1, action="raised", cause=cause, _headline=headline)
        )
        return NonFiniteError(incident)

    # The stored state

    def state_dict(self) -> dict[str, Any]:
        """Return only dicts, lists, strings and numbers, which load anywhere, with ``weights_only`` too."""
        state = {**self._unclaimed, "version": STATE_VERSION, **self.counters.state_dict()}
        for own_keys in self.events.state_dict:
            state |= own_keys()
        return {key: value for key, value in state.items() if value is not None}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take over what ``state_dict`` returned. If that is damaged, raise and change nothing."""
        version = state.get("version") if isinstance(state, Mapping) else None
        if version != STATE_VERSION:
            raise ValueError(
                f"nanguard: the stored guard state has format version {version!r}, and this release reads "
                f"version {STATE_VERSION}. If a newer release wrote it, upgrade nanguard."
            )
        before = self.state_dict()
        try:
            self._load(state)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            self._load(before)
            raise ValueError(f"nanguard: the stored guard state is damaged ({error!r})") from error
        self._loaded_at = self.counters.steps

    def _load(self, state: Mapping[str, Any]) -> None:
        self.counters.load_state_dict(state)
        self.events.load_state_dict(state)
        own = {"version", *self.counters.state_dict()}
        self._unclaimed = {key: value for key, value in state.items() if key not in own}

    def write_state(self, folder: str | Path) -> None:
        """Put the guard's state into a checkpoint's folder."""
        with self.log.surviving(f"write {STATE_FILE}"), atomically(os.path.join(folder, STATE_FILE)) as path:
            Path(path).write_text(json.dumps(self.state_dict()))

    def read_state(self, folder: str | Path) -> None:
        """Load the state in a checkpoint's folder. A file that was cut short costs only the counts."""
        path = Path(folder, STATE_FILE)
        try:
            state = json.loads(path.read_bytes())
        except FileNotFoundError:
            return
        except (OSError, ValueError) as error:
            self.log.warn(path, f"{path} cannot be read, so the run resumes without its counts: {error}")
            return
        try:
            self.load_state_dict(state)
        except ValueError as error:
            raise ValueError(f"{path}: {error}. Delete that file to resume with fresh counters.") from error
