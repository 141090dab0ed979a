from __future__ import annotations

from typing import Any

from stable_baselines3.common.callbacks import BaseCallback

from nanguard._adapter import Attachment, BaseGuard, takes_options
from nanguard.sb3._run import Run


class NanGuardCallback(BaseGuard, BaseCallback):
    """Guards every optimizer of an algorithm, and mends what its environments return, for one ``learn``.

    It takes nanguard's options. The counters go on from one ``learn`` to the next.
    """

    @takes_options
    def __init__(self, **options: Any) -> None:
        BaseGuard.__init__(self, options)
        BaseCallback.__init__(self)
        self._run: Run | None = None

    def _attachment(self) -> Attachment | None:
        return self._run.attachment if self._run else None

    def _on_training_start(self) -> None:
        if self._run:  # an exception may have ended it
            self._run.close()
        self._run = Run(self.model, self._logbook, self.locals)

    def _on_rollout_start(self) -> None:
        if self._run:
            self._run.before_rollout()

    def _on_step(self) -> bool:
        return True

    def _on_rollout_end(self) -> None:
        if self._run:
            self._run.after_rollout()

    def _on_training_end(self) -> None:
        if self._run:
            self._run.attachment.warn_if_poisoned()
            self._run.close()
