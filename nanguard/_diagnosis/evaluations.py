"""Explains non-finite results and errors where no gradient is recorded.

That is in validation, in generation, in a rollout or in inference. Such forwards are far more frequent than
steps, so little is kept of them. An error that is raised inside one still has its arguments in the traceback.
"""

from __future__ import annotations

import functools
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nanguard._core.training import Training
from nanguard._diagnosis import hints
from nanguard._diagnosis.batch import Arguments
from nanguard._diagnosis.calls import Call
from nanguard._diagnosis.errors import describe_failure, is_about_nan, may_be_due_to_nan, was_replayed
from nanguard._diagnosis.find_cause import Context, find_cause
from nanguard._diagnosis.history import RunHistory
from nanguard._diagnosis.loaded_batches import Loaders
from nanguard._diagnosis.replay.run import Symptom, symptom_of_error
from nanguard._incident import Cause
from nanguard._torch.frames import Role, role_of, source_of
from nanguard._tree import SCALARS, leaves

_MOST_FORWARDS, _MOST_LEAVES, _MOST_BYTES = 4, 64, 8 << 20
_FINITE_ON_REPLAY = (
    "the result was finite on replay, so it may come from an earlier batch, or from a metric's state"
)


def _without_grad(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function to run without gradients in a replay, which would turn them on."""

    @functools.wraps(function, assigned=(), updated=())
    def evaluate(*args: Any, **kwargs: Any) -> Any:
        with torch.no_grad():
            return function(*args, **kwargs)

    return evaluate


class LatestForwards:
    """The last few forwards outside training whose arguments are small, and the autocast of the latest.

    It keeps no model alive, and no object such as a cache of keys and values.
    """

    def __init__(self) -> None:
        self._forwards: deque[tuple[weakref.ref[nn.Module], Arguments]] = deque(maxlen=_MOST_FORWARDS)
        self._autocast: dict[str, torch.dtype] = {}

    def note(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Note a forward that is about to run."""
        self._autocast = {}
        size, is_flat = 0, not kwargs and {*map(type, args)} == {Tensor}
        found = args if is_flat else (leaf for _, leaf in islice(leaves((args, kwargs)), _MOST_LEAVES + 1))
        for number, leaf in enumerate(found):
            if type(leaf) is Tensor and leaf.layout is torch.strided and leaf.grad_fn is None:
                size, kind = size + leaf.nbytes, "cpu" if leaf.is_cpu else leaf.device.type
                if (leaf.is_cpu or torch.amp.is_autocast_available(kind)) and torch.is_autocast_enabled(kind):
                    self._autocast[kind] = torch.get_autocast_dtype(kind)
            elif isinstance(leaf, np.ndarray):
                size += leaf.nbytes
            elif type(leaf) not in SCALARS or number == _MOST_LEAVES:
                size += _MOST_BYTES
        if size < _MOST_BYTES:
            self._forwards.append((weakref.ref(module), (args, kwargs)))
        else:
            self._forwards.clear()

    def clear(self) -> None:
        self._forwards.clear()

    def suspects(self, error: BaseException) -> Iterator[tuple[nn.Module, Call, bool]]:
        """Yield each call that may be behind an error, with its model and whether it raised the error."""
        with suppress(Exception):  # arguments that cannot be copied
            for model, function, arguments in () if was_replayed(error) else _calls_in_traceback(error):
                yield model, self._call(model, function, arguments), True
            # No replay can show that an earlier forward led to the error, so the error has to say so.
            for reference, arguments in reversed(list(self._forwards)) if is_about_nan(error) else ():
                if (module := reference()) is not None:
                    yield module, self._call(module, module, arguments), False

    def _call(self, model: nn.Module, function: Callable[..., Any], arguments: Arguments) -> Call:
        device = next((each.device for each in model.parameters() if not each.is_meta), torch.device("cpu"))
        call = Call(_without_grad(function), arguments, device, watched=False, clone=False, streams=())
        call.autocast = self._autocast.get(device.type)
        return call


def _calls_in_traceback(error: BaseException) -> Iterator[tuple[nn.Module, Callable[..., Any], Arguments]]:
    """Yield the outermost call of a module, or of its ``generate``, that an error has come through.

    The frames that call a module, and that of the ``torch.no_grad`` decorator, leave their arguments as they
    were given. Any other decorated function may be a whole evaluation, and is not run again.
    """
    for frame, _ in traceback.walk_tb(error.__traceback__):
        is_decorator = source_of(frame) == "torch.utils._contextlib" and "func" in frame.f_locals
        if role_of(frame) is Role.MODULE:
            given = frame.f_locals
            yield given["self"], given["self"], (given["args"], given["kwargs"])
            return
        if is_decorator and getattr(frame.f_locals["func"], "__name__", "") == "generate":
            function, args, kwargs = (frame.f_locals[name] for name in ("func", "args", "kwargs"))
            if args and isinstance(args[0], nn.Module):
                yield args[0], functools.partial(function, args[0]), (args[1:], kwargs)
                return


class Evaluations:
    """Explains non-finite results outside training, with no optimizer and no other rank.

    It outlives the models, so it holds nothing of them between calls.

    Attributes:
        latest: The last few forwards that an error may turn out to be due to.
    """

    def __init__(self, loaders: Loaders) -> None:
        self._history = RunHistory(streams=set(), loaders=loaders)
        self.latest = LatestForwards()

    def note(
        self, models: Sequence[nn.Module], function: Callable[..., Any], arguments: Arguments
    ) -> Call | None:
        """Return a record of a call that is about to run, for ``note_clean`` or ``explain``."""
        try:
            first = next((each for model in models for each in model.parameters()), None)
            device = torch.device("cpu") if first is None or first.is_meta else first.device
            return Call(function, arguments, device, watched=True, clone=False, streams=self._history.streams)
        except Exception:  # a batch of a type that cannot be copied
            return None

    def note_clean(self, call: Call) -> None:
        """Learn from the first call with a finite result what an ordinary batch is like."""
        if self._history.usual_anomalies is None:
            self._history.learn_from([call])

    def explain(self, models: Sequence[nn.Module], call: Call, name: str, step: int) -> Cause | None:
        """Explain the non-finite result called ``name``, which ``call`` must return as its loss."""
        knows_usual = self._history.usual_anomalies is not None
        symptom = Symptom(
            {"loss"}, identity=name, trusts_batch=knows_usual, why_replay_may_miss=_FINITE_ON_REPLAY
        )
        return self._search(models, call, symptom, step)

    def explain_error(
        self, models: Sequence[nn.Module], call: Call, error: BaseException, step: int
    ) -> Cause | None:
        """Find the non-finite value without which a call would not have raised."""
        with suppress(Exception):  # an error's __str__ may itself raise
            if may_be_due_to_nan(error):
                return hints.if_known(self._search(models, call, symptom_of_error(error), step))
        return None

    def explain_crash(self, error: BaseException, models: Sequence[nn.Module], step: int) -> Cause | None:
        """Find the forward whose NaN is behind an error. ``models`` give its modules their names."""
        with suppress(Exception):  # an error's __str__ may itself raise
            is_suspect = may_be_due_to_nan(error)
            for model, call, has_raised in self.latest.suspects(error) if is_suspect else ():
                symptom = symptom_of_error(error) if has_raised else Symptom({"loss"}, may_blame_batch=False)
                is_known = any(model is each for outer in models for each in outer.modules())
                if cause := hints.if_known(
                    self._search(models if is_known else [model], call, symptom, step)
                ):
                    return cause
        return None

    def _search(self, models: Sequence[nn.Module], call: Call, symptom: Symptom, step: int) -> Cause | None:
        try:
            training = Training(models, [])
            context = Context(training, None, self._history)
        except Exception as error:
            return Cause(hint=describe_failure(error))
        self._history.budget.advance_to(step)
        return find_cause([call], symptom, context).cause
