"""What the callback, the plugin and ``protect``'s guard have in common."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from nanguard._guard import Core
from nanguard._incident import Incident
from nanguard._options import Options
from nanguard._record.recorder import Recorder

if TYPE_CHECKING:
    from torchmetrics import MetricCollection


class Facade:
    def __init__(self, options: Mapping[str, Any]) -> None:
        self._ledger = Recorder(Options.parse(options))
        self._metrics: MetricCollection | None = None

    def _current_core(self) -> Core | None:
        raise NotImplementedError

    @property
    def metrics(self) -> MetricCollection:
        """The counters of the run and its resumes. They are equal on all ranks, and need no sync."""
        if self._metrics is None:
            from nanguard._record.metrics import as_metrics  # torchmetrics takes seconds to import

            self._metrics = as_metrics(self._ledger.tally)
        return self._metrics

    @property
    def incidents(self) -> list[Incident]:
        """The latest hundred incidents, oldest first. The log file has them all."""
        return list(self._ledger.incidents)

    @property
    def step_was_skipped(self) -> bool:
        """Whether the latest step left the weights without its update."""
        return self._ledger.step_was_skipped

    def audit(self) -> None:
        """Raise ``NonFiniteError`` if this rank's weights, buffers or optimizer state are poisoned.

        Call it before saving a checkpoint yourself. It involves no other rank.
        """
        if (core := self._current_core()) is None:
            raise RuntimeError("nanguard: there is nothing to audit, as no model is being guarded")
        core.audit()

    def state_dict(self) -> dict[str, Any]:
        return self._ledger.tally.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._ledger.tally.load_state_dict(state_dict)
