"""Declares and validates the options, once for every integration."""

from __future__ import annotations

import inspect
import os
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from fnmatch import fnmatchcase
from numbers import Integral
from typing import Any, Literal, TypeVar, get_type_hints

from nanguard._incident import Incident

POLICIES = ("skip", "zero", "raise", "drop")
_Function = TypeVar("_Function", bound=Callable[..., Any])


def _option(default: Any, meaning: str) -> Any:
    return field(default=default, metadata={"help": meaning})


@dataclass(frozen=True, kw_only=True)
class Options:
    """The guard's options. Each field's metadata holds its help, for the launcher and the docstrings."""

    policy: Literal["skip", "zero", "raise", "drop"] = _option(
        "skip",
        'What to do about a step with a NaN or an Inf: "skip" its update, "drop" only the micro-batches and '
        'ranks whose loss is non-finite, "zero" the non-finite gradient elements and step, or "raise" '
        "NonFiniteError.",
    )
    patience: int | None = _option(
        100,
        "Stop the run at this many lost steps in a row, or when nine in ten of twice as many were lost. None "
        "never stops it.",
    )
    check_loss: bool = _option(
        True, "Count a step as bad if its loss is non-finite, even with finite gradients."
    )
    diagnose: bool = _option(True, "Find the op, line and sample behind a bad step, by running it again.")
    skip_errors: bool = _option(
        False, "Treat an error that a NaN or an Inf causes in a watched function as a bad step."
    )
    audit_every: int | None = _option(
        100,
        "Check the weights, buffers and optimizer state after the first update, and then this often. With "
        "None, only at bad steps, checkpoints and the end.",
    )
    rollback_every: int | None = _option(
        None,
        "Keep a clean state in host memory this often, and restore it if an audit fails. Without it, a "
        "failed audit raises.",
    )
    skip_spikes: bool = _option(
        False,
        "Skip a finite step whose gradient norm is a thousand times the recent ones, or that makes "
        "BatchNorm's statistics jump.",
    )
    rewind: bool = _option(
        False,
        "Return a run that has diverged to an earlier state, and lower its learning rate if that happens "
        "again.",
    )
    repair: bool | Literal["auto"] = _option(
        "auto",
        'When to prevent bad steps, as by replacing bad rows or running a module in float32: "auto" once ten '
        "of the last hundred were skipped, True from the first, and False never.",
    )
    log_dir: str | os.PathLike | None = _option(
        None,
        "The folder for the incident log and TensorBoard events. By default, the framework's log folder.",
    )
    on_incident: Callable[[Incident], Any] | None = _option(
        None,
        "A function to call with each Incident, on every rank. An error in it is reported once, and "
        "training goes on.",
    )
    capture: int | None = _option(
        None, "Save up to this many bad steps, each as a file that load_capture runs again."
    )
    exempt: Sequence[str] = _option(
        (),
        "Names or globs of the parameters and buffers whose NaN and Inf are meant. Their gradients are "
        "still checked. A mask of -inf needs no entry.",
    )

    def __post_init__(self) -> None:
        self._require(
            "policy", isinstance(self.policy, str) and self.policy in POLICIES, f"one of {POLICIES}"
        )
        for name in ("patience", "audit_every", "rollback_every"):
            value = getattr(self, name)
            whole = hasattr(value, "__index__") and not isinstance(value, bool)
            self._require(name, value is None or (whole and value > 0), "a positive integer or None")
        is_count = isinstance(self.capture, Integral) and not isinstance(self.capture, bool)
        self._require("capture", self.capture is None or (is_count and self.capture >= 0), "a count or None")
        for name in ("check_loss", "diagnose", "skip_errors", "skip_spikes", "rewind"):
            self._require(name, isinstance(getattr(self, name), bool), "True or False")
        self._require(
            "repair", isinstance(self.repair, bool) or self.repair == "auto", '"auto", True or False'
        )
        knows_cause = self.diagnose or self.repair is not True
        self._require("diagnose", knows_cause, "True for repair=True to know a cause")
        is_path = isinstance(self.log_dir, str | os.PathLike) and self.log_dir != ""
        self._require("log_dir", self.log_dir is None or is_path, "a path or None")
        self._require(
            "on_incident", self.on_incident is None or callable(self.on_incident), "callable or None"
        )
        are_globs = isinstance(self.exempt, Sequence) and all(isinstance(each, str) for each in self.exempt)
        self._require("exempt", are_globs and not isinstance(self.exempt, str), "a list of names or globs")
        object.__setattr__(self, "exempt", tuple(self.exempt))

    def exempts(self, name: str) -> bool:
        return any(glob == name or fnmatchcase(name, glob) for glob in self.exempt)

    def _require(self, name: str, holds: bool, allowed: str) -> None:
        if not holds:
            raise ValueError(f"nanguard: {name} must be {allowed}, not {getattr(self, name)!r}")

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Options:
        known = [option.name for option in fields(cls)]
        for name in given:
            if name not in known:
                raise TypeError(f"nanguard: unknown option {name!r}; the options are {', '.join(known)}")
        return cls(**given)


def takes_options(function: _Function) -> _Function:
    """Spell out ``**options`` in the signature, which LightningCLI reads, and in the docstring."""
    signature = inspect.signature(function)
    own = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
    types = get_type_hints(Options)
    options = [
        inspect.Parameter(f.name, inspect.Parameter.KEYWORD_ONLY, default=f.default, annotation=types[f.name])
        for f in fields(Options)
    ]
    function.__signature__ = signature.replace(parameters=own + options)  # type: ignore[attr-defined]
    lines = (f"{f.name} (default {f.default!r}): {f.metadata['help']}" for f in fields(Options))
    section = "\n".join(
        textwrap.fill(line, 100, initial_indent=" " * 4, subsequent_indent=" " * 8) for line in lines
    )
    function.__doc__ = f"{inspect.cleandoc(function.__doc__ or '')}\n\nOptions:\n{section}".lstrip()
    return function
