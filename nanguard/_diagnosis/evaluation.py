"""Explains a non-finite result outside training. It involves no other rank, and no optimizer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from nanguard._diagnosis import oddities
from nanguard._diagnosis.batch import Arguments
from nanguard._diagnosis.call import Call
from nanguard._diagnosis.deliveries import Loaders
from nanguard._diagnosis.indices import with_indices
from nanguard._diagnosis.inquiry import Experience, Inquiry, failure
from nanguard._diagnosis.replay import Symptom
from nanguard._incident import Cause
from nanguard._options import Options
from nanguard._restore.buffers import Buffers
from nanguard._setup import Setup

_NOT_AGAIN = "the result was finite on replay, so it may come from an earlier batch, or from a metric's state"


class Evaluations:
    """It outlives the models, and holds nothing of them between calls."""

    def __init__(self, options: Options, loaders: Loaders) -> None:
        self._options, self._loaders = options, loaders
        self._experience = Experience(streams=set(), loaders=loaders)

    def note(
        self, models: Sequence[nn.Module], function: Callable[..., Any], arguments: Arguments
    ) -> Call | None:
        try:
            first = next((each for model in models for each in model.parameters()), None)
            device = torch.device("cpu") if first is None or first.is_meta else first.device
            return Call(
                function, arguments, device, watched=True, clone=False, streams=self._experience.streams
            )
        except Exception:  # a batch of a type that cannot be copied
            return None

    def note_clean(self, call: Call) -> None:
        if self._experience.usual is None:
            self._experience.usual = set()
            with suppress(Exception):
                self._experience.usual = set(oddities.found_in([call]))

    def explain(self, models: Sequence[nn.Module], call: Call, name: str, step: int) -> Cause | None:
        """``name`` is that of the result, which ``call`` must give as its loss."""
        try:
            setup = Setup(models, [])
            buffers = Buffers(setup, self._options, optimizers=1)
            inquiry = Inquiry(setup, buffers, self._experience, [call], Symptom({"loss"}), None)
            self._experience.budget.advance_to(step)
            may_replay = self._experience.budget.allows((name, frozenset(inquiry.unusual)))
            cause = inquiry.by_replay() if may_replay else None
            why = (
                (inquiry.why_not_replayed or _NOT_AGAIN) if may_replay else "the budget for replays is spent"
            )
            if cause is None or cause._what.startswith("unknown"):
                cause = inquiry.from_batch(why) or cause
            return with_indices(cause, call, self._loaders, may_replay) if cause else Cause(hint=why)
        except Exception as error:
            return Cause(hint=failure(error))
