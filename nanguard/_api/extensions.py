"""The one list that turns options into extensions. Each is imported here, and only if it is on."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

from nanguard._core.attachment import Attachment
from nanguard._core.extension import Extension, ForEachAttachment
from nanguard._core.guard import GuardState, Origin
from nanguard._options import Options


def new_state(options: Options, origin: Origin, sharing: GuardState | None = None) -> GuardState:
    """Return a guard's state, with its extensions. It follows the same loaders as the guard ``sharing``."""
    state = GuardState(options, origin)
    for extension in _extensions(state, sharing):
        state.events.add(extension)
    return state


def _extensions(state: GuardState, sharing: GuardState | None) -> Iterator[Extension]:
    """Yield them in the order in which they hear each event."""
    from nanguard._extensions import (
        attributes,
        closures,
        comm_hooks,
        other_layers,
        plateau,
        rank_at_fault,
        validation,
    )
    from nanguard._extensions.passed_over.listener import PassedOver

    options = state.options
    yield attributes.Attributes(options)
    yield validation.Validation(state.log, state.events)
    yield ForEachAttachment(closures.Closures)  # before diagnosis, and before those that load weights
    yield ForEachAttachment(comm_hooks.CommHooks)
    yield ForEachAttachment(other_layers.OtherLayers)
    yield ForEachAttachment(rank_at_fault.listener_for)
    yield ForEachAttachment(plateau.Plateau)
    if options.skip_errors:  # before PassedOver, which would report the error as one that ends the step
        from nanguard._extensions.skip_errors import SkipErrors

        yield ForEachAttachment(SkipErrors)
    yield ForEachAttachment(PassedOver)  # before those that begin on the next forward
    if options.policy == "drop":
        yield ForEachAttachment(_dropper)
    make_repairer = None
    if options.diagnose or options.capture:  # before those whose ops it must not trace
        from nanguard._diagnosis.bad_records import RecordProofs
        from nanguard._diagnosis.extension import Diagnosis

        others = sharing.events.extensions if sharing else ()
        loaders = next((each.loaders for each in others if isinstance(each, Diagnosis)), None)
        yield (diagnosis := Diagnosis(options.diagnose, loaders))
        if options.diagnose:
            yield RecordProofs(diagnosis.loaders)
            make_repairer = partial(_repairer, state, diagnosis.loaders)
    if options.repair:
        from nanguard._extensions.remedies import Remedies

        yield Remedies(state, make_repairer, None if options.policy == "drop" else _dropper)
    spikes = None
    if options.skip_spikes or options.rewind:
        from nanguard._extensions.spikes import Spikes

        yield (spikes := Spikes())
    if options.rollback_every or options.rewind:
        from nanguard._extensions.rollback.recovery import Rollback

        yield Rollback(state, spikes if options.rewind else None)
    if state.origin is not Origin.PROTECT or Attachment.observers:  # a plain loop's saves go unseen otherwise
        from nanguard._extensions.backup import Backup

        yield Backup(state.log)


def _dropper(attachment: Attachment) -> Extension:
    from nanguard._extensions.drop import BatchDropper

    return BatchDropper(attachment)


def _repairer(state: GuardState, loaders: Any) -> Any:
    from nanguard._extensions.repair.repairer import Repairer

    return Repairer(state.log, loaders)
