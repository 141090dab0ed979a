"""When to audit, and what a failed audit leads to."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from nanguard._incident import Action, Counts
from nanguard._measure.audit import Auditor, Wound
from nanguard._measure.ranks import merge_counts
from nanguard._record import wording as _wording
from nanguard._record.recorder import Recorder
from nanguard._restore.buffers import Buffers
from nanguard._restore.rollback import Rollback
from nanguard._setup import Setup

_FRUITLESS_ROLLBACKS = 4


@dataclass(frozen=True)
class Damage:
    """The poisoned tensors of the ranks that were asked."""

    by_rank: dict[int, Sequence[Wound]]

    @property
    def wounds(self) -> list[Wound]:
        return [wound for wounds in self.by_rank.values() for wound in wounds]

    @property
    def reasons(self) -> set[str]:
        return {wound.reason for wound in self.wounds}

    @property
    def parameters(self) -> dict[str, Counts]:
        return merge_counts((w.name, (w.label, w.shard), w.counts) for w in self.wounds)

    def __str__(self) -> str:
        return _wording.damage(self.wounds)


class Health:
    def __init__(self, setup: Setup, buffers: Buffers, ledger: Recorder) -> None:
        self._setup, self._buffers, self._ledger = setup, buffers, ledger
        self._options = options = ledger.options
        self._auditor = Auditor(setup)
        self._rollback = Rollback(setup) if options.rollback_every else None
        self._interval = min(filter(None, (options.audit_every, options.rollback_every)), default=None)
        self._unaudited = set(range(len(setup.optimizers)))  # optimizers before their first update
        self._since_audit = self._fruitless = 0
        self._since_saved = options.rollback_every or 0
        self._unfit: list[Wound] = []
        self.started = False

    def restart(self) -> None:
        """A state was loaded, and what was known of the old one no longer holds."""
        self.started = False
        if self._rollback:
            self._rollback.is_empty = True

    def release(self) -> None:
        self._rollback = None

    def start(self) -> None:
        """Take the baseline, from this rank alone."""
        self.started = True
        buffers = {self._buffers.name(key): saved.value for key, saved in self._buffers.before_step(0)}
        self._unfit, warnings = self._auditor.start(buffers)
        for warning in warnings:
            if self._ledger.is_main or warning.endswith("shard"):
                self._ledger.console.once(warning, warning)

    def unfit_to_start(self, together: bool) -> Damage | None:
        unfit, self._unfit = self._unfit, []
        return self._share(unfit, together)

    def before_update(self) -> None:
        if self._rollback:
            if self._rollback.is_empty:  # not at the start: FSDP may have had the weights gathered then
                self._rollback.save(self._buffers.before_step(0))
            self._rollback.save_followers()

    def check(self, together: bool) -> Damage | None:
        """Audit now. Only ``together`` involves other ranks."""
        if not self.started:
            self.start()
        buffers: dict[str, Tensor | None] = {
            self._buffers.name(k): b for k, b in self._buffers.current().items()
        }
        return self._share(self._auditor.check(buffers), together)

    def _share(self, wounds: list[Wound], together: bool) -> Damage | None:
        ranks = self._setup.ranks
        if not together:
            return Damage({ranks.rank: wounds}) if wounds else None
        if not ranks.highest(bool(wounds)):
            return None
        return Damage({rank: found for rank, found in ranks.gather(wounds).items() if found})

    def count_update(self, index: int) -> bool:
        """Returns whether an audit is due."""
        self._since_audit += 1
        self._since_saved += 1
        if self._interval is None:
            return False
        saving = self._rollback is not None and self._since_saved >= (self._options.rollback_every or 0)
        return index in self._unaudited or self._since_audit >= self._interval or saving

    def passed(self, index: int) -> None:
        """Call it after a clean scheduled audit, once the buffers have been saved."""
        self._unaudited.discard(index)
        self._since_audit = 0
        if self._rollback and self._since_saved >= (self._options.rollback_every or 0):
            self._rollback.save(self._buffers.before_step(index))
            self._since_saved = self._fruitless = 0

    def recover(self) -> tuple[Action, str]:
        """Roll back if that can help. Returns the action, and words to add to the message."""
        if self._rollback is None:
            return "raised", ". Resume from a clean checkpoint; rollback_every would have undone this"
        if self._fruitless >= _FRUITLESS_ROLLBACKS:
            return "raised", f". {self._fruitless} rollbacks in a row have made no progress"
        self._fruitless += 1
        self._rollback.restore()
        self._buffers.reset()
        self._since_audit = self._since_saved = 0
        self._ledger.tally.rollbacks += 1
        return "rolled_back", ""
