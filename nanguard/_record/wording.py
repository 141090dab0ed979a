"""The first line of an incident's message."""

from __future__ import annotations

from collections.abc import Sequence

from nanguard._incident import Action, kinds, listed, plural
from nanguard._measure.audit import Wound
from nanguard._measure.evidence import Finding

_VERBS = {"skipped": "skipped", "zeroed": "zeroed", "raised": "stopped at", "rolled_back": "rolled back at"}
_STATE = {"weights": "weights", "buffers": "buffers", "optimizer_state": "optimizer state"}


def bad_step(action: Action, step: int, so_far: int, finding: Finding, several_ranks: bool) -> str:
    parts = []
    if finding.error:
        parts.append(finding.error)
    if "loss" in finding.reasons:
        parts.append(f"{listed(finding.loss)} loss")
    if finding.parameters:
        parts.append(
            f"{listed(kinds(*finding.parameters.values()))} in {len(finding.parameters)} of "
            f"{finding.gradients} gradients, first {next(iter(finding.parameters))}"
        )
    if "grad_norm" in finding.reasons:
        parts.append("the gradient norm overflows")
    if several_ranks and finding.ranks:
        parts.append(f"from {plural('rank', finding.ranks)}")
    return f"{_VERBS[action]} step {step} ({so_far} of {step + 1} so far): {'; '.join(parts)}"


def damage(wounds: Sequence[Wound]) -> str:
    parts = []
    for reason, noun in _STATE.items():
        found = [wound for wound in wounds if wound.reason == reason]
        if found:
            labels = dict.fromkeys(wound.label for wound in found)
            parts.append(f"{listed(kinds(*(w.counts for w in found)))} in {noun} ({listed(labels, 3)})")
    return "; ".join(parts)


def failed_audit(action: Action, step: int, what: object) -> str:
    return f"{_VERBS[action]} step {step}: {what}"
