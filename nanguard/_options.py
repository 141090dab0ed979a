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
    """The guard's options. Each field's metadata holds its line of help."""

    policy: Literal["skip", "zero", "raise", "drop"] = _option(
        "skip", "withhold a bad step, zero its non-finite elements, raise, or drop only its bad batches"
    )
    patience: int | None = _option(100, "raise on the bad step that would make this many withheld in a row")
    check_loss: bool = _option(True, "a non-finite loss makes the step bad, even with finite gradients")
    diagnose: bool = _option(True, "find the cause of bad steps, within a budget")
    skip_errors: bool = _option(False, "treat torch's own value checks in a watched function as a bad step")
    audit_every: int | None = _option(100, "check weights, buffers and optimizer state this often")
    rollback_every: int | None = _option(None, "keep a clean state this often; restore it if an audit fails")
    skip_spikes: bool = _option(False, "skip a step whose gradient norm is a thousand times the recent ones")
    rewind: bool = _option(False, "return a diverged run to an earlier state; lower its rate if that recurs")
    repair: bool = _option(False, "once a cause is proved, replace such rows, or run such modules in float32")
    log_dir: str | os.PathLike | None = _option(None, "where incidents and TensorBoard events go")
    on_incident: Callable[[Incident], Any] | None = _option(None, "called with each incident")
    capture: int | None = _option(None, "save this many bad steps, each as a file that load_capture opens")
    exempt: Sequence[str] = _option((), "globs for the parameters and buffers whose NaN and Inf are meant")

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
        for name in ("check_loss", "diagnose", "skip_errors", "skip_spikes", "rewind", "repair"):
            self._require(name, isinstance(getattr(self, name), bool), "True or False")
        self._require("diagnose", self.diagnose or not self.repair, "True for repair=True to know a cause")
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
