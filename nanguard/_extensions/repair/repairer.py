"""Makes the repair that a proved cause calls for."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

from torch import nn

from nanguard._core.attachment import Attachment
from nanguard._core.extension import Extension
from nanguard._core.guard import Origin
from nanguard._core.guarded_optimizer import GuardedOptimizer
from nanguard._core.reports import StepReport
from nanguard._diagnosis._internals.loaders import LoaderInfo
from nanguard._diagnosis.batch import row_count
from nanguard._diagnosis.diagnoser import Diagnoser
from nanguard._diagnosis.extension import StepDiagnosis
from nanguard._diagnosis.loaded_batches import LoadedBatch, Loaders, StepBatch
from nanguard._extensions.repair.rows import ENOUGH_ROWS, MOST_ROWS, RowReplacer, dataset_name, is_too_many
from nanguard._extensions.repair.search import bad_fields, count_rows, training_batches
from nanguard._extensions.repair.state import BadField, Repairs
from nanguard._extensions.repair.together import belong_together
from nanguard._float32 import keep_modules_in_float32
from nanguard._incident import Cause, Incident, listed, plural, proved
from nanguard._log.log import Log
from nanguard._patches import Patches
from nanguard._torch.modules import named_modules

_HIGH_SHARE = 0.1


class _Models:
    """Weak references to the models that a guard is on, by the patches that will take it off.

    Each entry also refers to the patches that keep its modules in float32, which can be undone sooner.
    """

    def __init__(self) -> None:
        self.by_patches: weakref.WeakKeyDictionary[
            Patches, tuple[weakref.ref[Patches], list[weakref.ref[nn.Module]]]
        ] = weakref.WeakKeyDictionary()

    def add(self, models: Sequence[nn.Module], patches: Patches) -> None:
        if (known := self.by_patches.get(patches)) is None:
            in_float32 = Patches()
            patches.on_undo(in_float32.undo)
        self.by_patches[patches] = (
            known[0] if known else weakref.ref(in_float32),
            list(map(weakref.ref, models)),
        )

    def __iter__(self) -> Iterator[tuple[Patches, list[nn.Module]]]:
        """Yield each group of models, after its float32 patches."""
        for in_float32, references in list(self.by_patches.values()):
            if (patches := in_float32()) is not None:
                yield patches, [model for reference in references if (model := reference()) is not None]

    def are_training(self) -> bool:
        """Return whether any is in training mode. Lightning starts to load before there is one."""
        models = [model for _, some in self for model in some]
        return not models or any(model.training for model in models)


class Repairer(Extension):
    """The repairs of one guard. It outlives a run, so it keeps no model alive.

    Attributes:
        rows: Replaces rows and records in the loaders that are followed.
        loaders: Those loaders.
    """

    def __init__(self, log: Log, loaders: Loaders) -> None:
        self._log, self.loaders, self._models = log, loaders, _Models()
        self.rows = RowReplacer(log, loaders, self._models.are_training)
        self._are_together: dict[str, bool] = {}  # whether a dataset's rows belong together, once it is tried
        self._counted: weakref.WeakSet[LoadedBatch] = weakref.WeakSet()
        self._shares: dict[BadField, tuple[int, int]] = {}  # the bad rows and all rows, of those batches

    def attach(self, attachment: Attachment) -> None:
        self.use_models(attachment.training.models, attachment.patches)
        attachment.events.add(_RowCount(self, attachment))

    def begin_run(self) -> None:
        self.rows.start_from(Repairs())
        self._are_together, self._shares = {}, {}

    def state_dict(self) -> dict[str, Any]:
        return {"repairs": self.rows.repairs.state_dict() if self.rows.repairs else None}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.rows.start_from(Repairs.of(state["repairs"]) if "repairs" in state else Repairs())
        self.keep_in_float32()

    def use_models(self, models: Sequence[nn.Module], patches: Patches) -> None:
        """Apply all repairs to these models and to the loaders, until ``patches`` is undone."""
        loaders = self.loaders
        if patches not in self._models.by_patches:
            patches.on_undo(partial(self._detach, weakref.ref(patches), loaders))
        self._models.add(models, patches)
        loaders.replacers.add(self.rows)
        self.keep_in_float32()

    def _detach(self, reference: weakref.ref[Patches], loaders: Loaders) -> None:
        if (patches := reference()) is not None:
            self._models.by_patches.pop(patches, None)
        if not self._models.by_patches:
            loaders.replacers.discard(self.rows)
            self.rows.forget_proofs()

    def keep_in_float32(self) -> None:
        """Bring the models up to date with the repairs, which may just have been loaded."""
        if names := self.rows.repairs.float32_modules:
            for patches, models in self._models:
                with self._log.surviving("keep the repaired modules in float32"):
                    keep_modules_in_float32(named_modules(models), names, patches)

    def take_back(self, is_float32: bool) -> None:
        """Undo the float32 modules, or else the replacing of non-finite rows."""
        if is_float32:
            self.rows.repairs = replace(self.rows.repairs, float32_modules=())
            for patches, _ in self._models:
                patches.undo()
        else:
            self.rows.repairs = replace(self.rows.repairs, fields=())

    # On a bad step. Every rank must call these.

    def repair(
        self, attachment: Attachment, report: StepReport, incident: Incident, takes_records: bool
    ) -> str:
        """Make the repair that a step's cause calls for, and say what is new."""
        cause, at_fault = incident.cause, attachment.training.ranks.rank in report.ranks or not report.ranks
        assert cause is not None
        found = self._find(attachment, cause, at_fault, takes_records)
        if cause.phase == "input" and not self.loaders.recent:
            watched = " that guard.watch(loader) follows" * (attachment.state.origin is Origin.PROTECT)
            self._log.warn("no loader", f"such rows can be replaced, but only in a DataLoader{watched}")
        if new := found - self.rows.repairs:
            self.rows.repairs |= new
            self.keep_in_float32()
            self.loaders.has_found_record |= bool(new.float32_modules)  # a later batch may overflow elsewhere
        return _describe(new)

    def _find(self, attachment: Attachment, cause: Cause, at_fault: bool, takes_records: bool) -> Repairs:
        """Return the repair that would prevent a cause. It is the same on all ranks, and may be empty."""
        facts = proved(cause)
        if facts.float32_modules:
            names = () if facts.has_float16_weights else facts.float32_modules
            return Repairs(float32_modules=names)
        if not (facts.rows and cause.samples):
            return Repairs()
        own, batches, fields, loaders, objection = Repairs(), [], {}, self.loaders, ""
        listeners = attachment.events.extensions
        diagnoser = next(each for each in listeners if isinstance(each, StepDiagnosis)).diagnoser
        calls = diagnoser.calls_of_step()
        with self._log.surviving("look for a repair"):
            batches = training_batches(calls, loaders)
            fields = bad_fields(cause, calls, batches, loaders) if at_fault else {}
            own = Repairs(fields=tuple(dict.fromkeys(fields.values())))
            own |= self._harmful(batches, loaders) if takes_records else Repairs()
            if calls and (trainer := calls[0].trainer):
                self.rows.trainer = weakref.ref(trainer)
            # A record that makes several rows, such as a pair, is replaced whole.
            are_rows = own.fields or (own and row_count(calls[0].arguments) <= len(batches[-1].loaded.keys))
            if any(self._breaks_most_rows(*each) for each in fields.items()):
                objection = MOST_ROWS
            elif are_rows and self._rows_belong_together(attachment, diagnoser, cause, batches):
                objection = "the rows of a batch belong together, as pairs, groups or under a carried state"
        everyones = attachment.training.ranks.gather((own, objection)).values()
        if objection := max(each for _, each in everyones):
            self._log.warn(objection, f"{objection}, so none is replaced. Correct or remove the bad records")
            return Repairs()
        found: Repairs = reduce(operator.or_, (each for each, _ in everyones))
        for rule in found.fields:
            for loader in _loaders_for(rule, fields, batches):
                self.rows.prove_field(loader, rule)
        return found

    def _breaks_most_rows(self, loader: LoaderInfo, rule: BadField) -> bool:
        """Go by all the batches that were recent at a bad step, so that no lucky few decide."""
        new = [each for each in list(self.loaders.recent[loader].batches) if each not in self._counted]
        self._counted.update(new)
        counts = [self._shares.get(rule, (0, 0)), *(count_rows(each, rule) for each in new)]
        self._shares[rule] = sum(bad for bad, _ in counts), sum(rows for _, rows in counts)
        return rule not in self.rows.repairs.fields and is_too_many(*self._shares[rule])

    def _rows_belong_together(
        self, attachment: Attachment, diagnoser: Diagnoser, cause: Cause, batches: Sequence[StepBatch]
    ) -> bool:
        """Try the guilty call, and the tape that has the loss of a loop that watches none."""
        loader, loaded, _ = batches[-1]
        if (name := dataset_name(loader)) not in self._are_together:
            calls, taped = diagnoser.calls_of_step(), diagnoser.tapes.calls()
            tried = (max(each, key=lambda call: call.is_guilty) for each in (calls, taped) if each)
            self._are_together[name] = any(
                belong_together(attachment, call, cause.samples, loaded) for call in tried
            )
        return self._are_together[name]

    def _harmful(self, batches: Sequence[StepBatch], loaders: Loaders) -> Repairs:
        """Hold this step against the records that were proved guilty. Return those now harmful."""
        found = Repairs()
        # Of batches that are alike, as in each epoch over a small dataset, the latest stands for all.
        latest = {(each.loader, each.loaded.guilty_records): each.loaded for each in batches}
        for (loader, guilty), loaded in latest.items():
            if not (guilty and isinstance(loaded.keys, list)) or is_too_many(len(guilty), len(loaded.keys)):
                continue
            suspects = self.rows.suspects_in(loader)
            harmful = suspects.blame(loaded.keys, guilty)
            loaders.has_found_record |= suspects.is_worth_a_search()
            found |= Repairs(records={dataset_name(loader): harmful} if harmful else {})
        return found


class _RowCount(Extension):
    """Counts the rows that are replaced on all ranks, in the sum that each step takes anyway."""

    def __init__(self, repairer: Repairer, attachment: Attachment) -> None:
        self._repairer, self._state, self._training = repairer, attachment.state, attachment.training
        self._sent = 0  # the rows that went into the latest check

    def before_check(self, optimizer: GuardedOptimizer) -> None:
        optimizer.step.tally = self._sent = self._repairer.rows.replaced

    def before_update(self, optimizer: GuardedOptimizer, is_applied: bool) -> None:
        rows, log, ranks = self._repairer.rows, self._state.log, self._training.ranks
        counters, everyones = log.counters, round(optimizer.check.tally or 0)
        rows.replaced, self._sent = rows.replaced - self._sent, 0
        counters.replaced_rows += everyones
        rows.total += everyones
        while rows.unlogged:
            cause, headline = rows.unlogged.popleft(), "replaced rows with good ones of the same batch"
            log.append(
                Incident(
                    step=counters.steps - 1,
                    action="replaced",
                    ranks=(ranks.rank,),
                    cause=cause,
                    _headline=headline,
                )
            )
        if everyones and (seen := rows.seen * ranks.size) >= ENOUGH_ROWS and rows.total > _HIGH_SHARE * seen:
            log.warn(
                "replaced rows",
                f"HIGH SHARE OF REPLACED ROWS: {rows.total / seen:.0%} since the first repair. The model "
                "never sees those records, and sees others twice, which may bias it. Fix the data",
            )


def _loaders_for(
    rule: BadField, own: Mapping[LoaderInfo, BadField], batches: Sequence[StepBatch]
) -> Collection[LoaderInfo]:
    """Return the loaders in which this rank has proved a rule, or else the counterpart of another rank's."""
    if proving := [loader for loader, each in own.items() if each == rule]:
        return proving
    alike = {each.loader for each in batches if dataset_name(each.loader) == rule.dataset}
    return alike if len(alike) == 1 else ()


def _describe(new: Repairs) -> str:
    """Say what a repair changes, and how to fix its cause for good."""
    parts = []
    for rule in new.fields:
        where = f"{plural('column', rule.columns)} of " * bool(rule.columns)
        parts.append(
            f"rows with {' or '.join(rule.kinds)} in {where}{rule.path} of the {rule.dataset} are now "
            "replaced by good rows of the same batch. To fix it for good, fill in or remove those records: "
            "nanguard report --indices lists them"
        )
    for dataset, indices in new.records.items():
        parts.append(
            f"{plural('record', tuple(sorted(indices)))} of the {dataset} will be replaced by others of the "
            "same batch. To fix it for good, correct or remove such records"
        )
    if names := list(new.float32_modules):
        parts.append(
            f"{listed(names)} will run in float32. To fix it for good, and for inference, add  "
            f"nanguard.keep_in_float32(model, {names})"
        )
    return "; ".join(parts)
