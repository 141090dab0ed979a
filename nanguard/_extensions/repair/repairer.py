"""Makes the repair that a proved cause calls for, or says that ``repair=True`` would."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial, reduce

from torch import nn

from nanguard._core.ranks import Ranks
from nanguard._diagnosis._internals.loaders import LoaderInfo
from nanguard._diagnosis.calls import Call
from nanguard._diagnosis.loaded_batches import Loaders, StepBatch
from nanguard._extensions.repair.rows import RowReplacer, dataset_name, is_too_many
from nanguard._extensions.repair.search import bad_fields, training_batches
from nanguard._extensions.repair.state import BadField, Repairs
from nanguard._float32 import keep_modules_in_float32
from nanguard._incident import Cause, Incident, listed, plural, proved
from nanguard._log.log import Log
from nanguard._options import Options
from nanguard._patches import Patches
from nanguard._torch.modules import named_modules

_HIGH_SHARE, _ENOUGH_ROWS = 0.1, 200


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


class Repairer:
    """The repairs of one guard. It outlives a run, so it keeps no model alive.

    Attributes:
        rows: Replaces rows and records in the loaders that are followed.
        may_miss_loaders: Whether the loop may have a loader that it has not shown to the guard.
    """

    def __init__(self, options: Options, recorder: Log) -> None:
        self._is_on, self._recorder, self._models = options.repair, recorder, _Models()
        self.may_miss_loaders, self._taken_back = False, Repairs()
        self.rows = RowReplacer(recorder, self._models.are_training)

    def attach(self, models: Sequence[nn.Module], loaders: Loaders, patches: Patches) -> None:
        """Apply the repairs to these models and loaders, and any later ones, until ``patches`` is undone."""
        if not self._is_on:
            return
        if patches not in self._models.by_patches:
            patches.on_undo(partial(self._detach, weakref.ref(patches), loaders))
        self._models.add(models, patches)
        loaders.replacers.add(self.rows)
        self.rows.followed = loaders.recent
        self.keep_in_float32()

    def _detach(self, reference: weakref.ref[Patches], loaders: Loaders) -> None:
        if (patches := reference()) is not None:
            self._models.by_patches.pop(patches, None)
        if not self._models.by_patches:
            loaders.replacers.discard(self.rows)
            self.rows.forget_proofs()

    def keep_in_float32(self) -> None:
        """Bring the models up to date with the repairs, which may just have been loaded."""
        if names := self._recorder.counters.repairs.float32_modules:
            for patches, models in self._models:
                with self._recorder.surviving("keep the repaired modules in float32"):
                    keep_modules_in_float32(named_modules(models), names, patches)

    def take_back(self, repairs: Repairs) -> None:
        """Undo some repairs, and do not find them again. Every rank must call it, with the same ones."""
        self._taken_back |= repairs
        self.rows.repairs -= repairs
        if repairs.float32_modules:
            for patches, _ in self._models:
                patches.undo()
            self.keep_in_float32()

    # On a bad step. Every rank must call these.

    def find(
        self, cause: Cause, calls: Sequence[Call], loaders: Loaders, ranks: Ranks, at_fault: bool
    ) -> Repairs:
        """Return the repair that would prevent a cause. It is the same on all ranks, and may be empty."""
        facts = proved(cause)
        if facts.float32_modules:
            names = () if facts.has_float16_weights else facts.float32_modules
            return Repairs(float32_modules=names) - self._taken_back
        if not (facts.rows and cause.samples):
            return Repairs()
        own, batches, fields = Repairs(), [], {}
        with self._recorder.surviving("look for a repair"):
            batches = training_batches(calls, loaders)
            fields = bad_fields(cause, calls, batches, loaders) if at_fault else {}
            own = Repairs(fields=tuple(dict.fromkeys(fields.values()))) | self._harmful(batches, loaders)
        found: Repairs = reduce(operator.or_, ranks.gather(own).values())
        for rule in found.fields if self._is_on else ():
            for loader in _loaders_for(rule, fields, batches):
                self.rows.prove_field(loader, rule, cause.indices)
        return found - self._taken_back

    def _harmful(self, batches: Sequence[StepBatch], loaders: Loaders) -> Repairs:
        """Hold this step against the records that were proved guilty, and return those that are now harmful.

        With repairs off, it returns them all, for the advice.
        """
        found = Repairs()
        # Of batches that are alike, as in each epoch over a small dataset, the latest stands for all.
        latest = {(each.loader, each.loaded.guilty_records): each.loaded for each in batches}
        for (loader, guilty), loaded in latest.items():
            if not (guilty and isinstance(loaded.keys, list)) or is_too_many(len(guilty), len(loaded.keys)):
                continue
            harmful = frozenset(guilty)
            if self._is_on:
                suspects = self.rows.suspects_in(loader)
                harmful = suspects.blame(loaded.keys, guilty)
                loaders.has_found_record |= suspects.is_worth_a_search()
            found |= Repairs(records={dataset_name(loader): harmful} if harmful else {})
        return found

    def with_advice(self, cause: Cause, found: Repairs, loaders: Loaders) -> Cause:
        """Return the cause with the option in its hint, if that would help and is not given."""
        option = "repair=True" if self._recorder.script_has_guard else "--repair (repair=True)"
        is_input = proved(cause).rows and cause.samples and cause.phase == "input"
        if found and not self._is_on:
            what = "running those modules in float32" if found.float32_modules else "replacing such rows"
            advice = f"{option} would keep the run going, by {what}"
        elif is_input and not (found or loaders.recent) and (self._is_on or self.may_miss_loaders):
            watched = " that guard.watch(loader) follows" * self.may_miss_loaders
            advice = f"{option} replaces such rows, but only in the batches of a DataLoader{watched}"
        else:
            return cause
        return replace(cause, hint=f"{cause.hint}. {advice}" if cause.hint else advice)

    def make(self, found: Repairs, incident: Incident) -> None:
        """Make the repairs that are new, and log them. ``incident`` is the bad step's."""
        if self._is_on and incident.cause and (new := found - self.rows.repairs):
            self.rows.repairs |= new
            self.keep_in_float32()
            headline = f"repaired after step {self._recorder.shown(incident.step)}: {_describe(new)}"
            self._recorder.report(
                Incident(
                    step=incident.step,
                    action="repaired",
                    ranks=incident.ranks,
                    cause=incident.cause,
                    _headline=self._recorder.labelled(headline),
                )
            )

    # On every step

    @contextmanager
    def counting(self, ranks: Ranks) -> Iterator[None]:
        """Count the replaced rows of all ranks, in the sum over the ranks that the block takes anyway."""
        rows, recorder, counters = self.rows, self._recorder, self._recorder.counters
        own = rows.replaced
        rows.replaced -= own
        ranks.carried = own
        try:
            yield
            everyones = round(ranks.carried)
        finally:
            ranks.carried = None
        counters.replaced_rows += everyones
        rows.total += everyones
        while rows.unlogged:
            cause, headline = rows.unlogged.popleft(), "replaced rows with good ones of the same batch"
            recorder.log(
                Incident(
                    step=counters.steps,
                    action="replaced",
                    ranks=(ranks.rank,),
                    cause=cause,
                    _headline=headline,
                )
            )
        if everyones and (seen := rows.seen * ranks.size) >= _ENOUGH_ROWS and rows.total > _HIGH_SHARE * seen:
            recorder.warn(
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
