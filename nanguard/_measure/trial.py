"""Tells whether a streak of bad steps comes from the data or from the weights.

The steps of a trial alternate between older weights and the run's own. Bad data is bad for both.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from nanguard._measure.spikes import FACTOR

ROUNDS = 2  # of older weights, then the run's own. With one, a lull in bad data would often convict them
_RECOVERY = 10  # older weights must undo all but this part of a rise in the loss


@dataclass(frozen=True)
class Level:
    """How one optimizer's steps looked when a state was kept."""

    usual: float  # the median norm
    bar: float
    loss: float | None  # None where the guard sees no loss

    def is_exceeded(self, norm: float, loss: float | None) -> bool:
        """Healthy gradients may grow a thousandfold too, but then the loss falls."""
        if loss is None or self.loss is None:
            return norm > FACTOR * self.bar
        return norm > self.bar and self._has_risen(loss)

    def is_regained(self, norm: float, loss: float | None, own_loss: float | None) -> bool:
        """Whether older weights do as they used to, on data on which the run's own had ``own_loss``."""
        if loss is None or self.loss is None or own_loss is None or not self._has_risen(own_loss):
            return norm <= self.bar
        return norm <= self.bar and loss - self.loss < (own_loss - self.loss) / _RECOVERY

    def _has_risen(self, loss: float) -> bool:
        return self.loss is not None and loss - self.loss > abs(self.loss)


@dataclass(frozen=True)
class Trial:
    index: int  # of the optimizer whose steps are bad
    own_loss: float | None  # of its latest step on the run's own weights, if all in that was finite
    steps: int = 0  # that have spoken against the run's own weights
    waited: int = 0  # other optimizers' steps since

    @property
    def wants_older_weights(self) -> bool:
        return self.steps % 2 == 0

    @property
    def is_proven(self) -> bool:
        return self.steps == 2 * ROUNDS

    def further(self, own_loss: float | None) -> Trial:
        return replace(self, own_loss=own_loss, steps=self.steps + 1, waited=0)
