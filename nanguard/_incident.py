"""What the guard tells people: the incident, its cause, and the error that carries them."""

from __future__ import annotations

import logging
import re
import socket
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import InitVar, dataclass, field, replace
from typing import Any, Literal

Action = Literal[
    "skipped", "zeroed", "dropped", "applied", "rolled_back", "raised", "noted", "replaced", "repaired"
]
Phase = Literal["input", "forward", "backward", "optimizer"]
REASONS = (
    "loss",
    "gradients",
    "grad_norm",
    "exception",
    "weights",
    "buffers",
    "optimizer_state",
    "spike",
    "rewind",
)
VERBS = {"raised": "stopped at", "rolled_back": "rolled back at", "dropped": "dropped bad batches from"}
CAPTURE_FORMAT = "nanguard capture"
MAY_BE_SHORT = "more records may be bad than are named: nanguard.check_data(loader, function) lists them all"


def is_capture(saved: object) -> bool:
    """Return whether what is given to ``torch.save``, or was, is the guard's own record of a bad step."""
    return isinstance(saved, dict) and isinstance(kind := saved.get("format"), str) and kind == CAPTURE_FORMAT


@dataclass(frozen=True)
class Counts:
    """How many elements of a tensor are NaN, +Inf and -Inf.

    Attributes:
        nan: The NaN elements.
        posinf: The +Inf elements.
        neginf: The -Inf elements.

    Examples:
        >>> from nanguard import Counts
        >>> Counts(nan=2) + Counts(nan=1, posinf=1)
        Counts(nan=3, posinf=1, neginf=0)
    """

    nan: int = 0
    posinf: int = 0
    neginf: int = 0

    def __add__(self, other: Counts) -> Counts:
        return Counts(self.nan + other.nan, self.posinf + other.posinf, self.neginf + other.neginf)


def total(counts: Counts) -> int:
    return counts.nan + counts.posinf + counts.neginf


def kinds(*counts: Counts) -> tuple[str, ...]:
    """Return which of NaN, +Inf and -Inf occur."""
    every = sum(counts, Counts())
    return tuple(
        name for name, n in (("NaN", every.nan), ("+Inf", every.posinf), ("-Inf", every.neginf)) if n
    )


def listed(items: Iterable[Any], most: int = 8) -> str:
    names = [str(item) for item in items]
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def printable(line: str) -> str:
    """Escape control characters and invalid Unicode, which names from users' files may hold."""
    if line.isprintable():
        return line
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in line)


def warn(message: str, *args: object, level: int = logging.WARNING) -> None:
    """Send a warning to the ``nanguard`` logger.

    With its defaults, ``logging.config.dictConfig`` disables every logger that it does not name, which would
    silence the guard by accident. So the logger is enabled again. Its level still silences it on purpose.
    """
    logger = logging.getLogger("nanguard")
    logger.disabled = False
    # Progress bars are cleared first and drawn again afterwards, so that the message has its own lines.
    bars = getattr(sys.modules.get("tqdm"), "tqdm", None) if logger.isEnabledFor(level) else None
    with bars.external_write_mode(sys.stderr, nolock=True) if bars else nullcontext():
        logger.log(level, message, *args)


def row(label: str, text: str) -> str:
    return f"  {label:<8}{printable(text)}"


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def plural(noun: str, items: tuple[Any, ...]) -> str:
    return f"{noun}{'s' if len(items) > 1 else ''} {listed(items)}"


@dataclass(frozen=True, kw_only=True)
class Proved:
    """What a diagnosis has established well enough for the guard to act on.

    Attributes:
        rows: Whether the cause's ``samples`` are proved guilty. They hold a non-finite input, or they are
            finite and a replay shows them to make the step bad, in a run that has not diverged.
        columns: For a non-finite input, the first 16 guilty indices along its second dimension.
        float32_modules: The modules that, run in float32 under autocast, make a float16 overflow go away.
        has_float16_weights: Whether the weights are float16, so that those modules are not enough alone.
    """

    rows: bool = False
    columns: tuple[int, ...] = ()
    float32_modules: tuple[str, ...] = ()
    has_float16_weights: bool = False


@dataclass(frozen=True, kw_only=True)
class Cause:
    """Where a non-finite value came from. What is not known is ``None`` or empty, never guessed.

    ``str()`` gives the rows that are printed under an incident's first line.

    Attributes:
        phase: Whether the value was in the input, or arose in forward, in backward or in the optimizer.
        op: The torch operator that made it. In backward, the forward operator whose derivative did.
        module: The name of the module that was running, or that holds the non-finite tensor.
        file: The path of the innermost source file that is not torch's or a training framework's.
        line: The line in ``file``.
        input: The path of the guilty input within the batch, such as ``batch['labels']``.
        samples: The guilty rows of the batch.
        indices: The dataset indices of those rows, if the loader was followed.
        ids: Those records' own names, such as an ``id`` field or a file name, in the order of ``indices``.
            A stream's records have no indices, and may still have ids.
        hint: What usually fixes this kind of fault, or why the cause is unknown.
        repeated: Whether the fault came again on the same data. ``None`` if that was not tried.
        host: The machine on which that was tried.
        device: The device on which that was tried.

    Examples:
        >>> import torch, nanguard
        >>> cause = nanguard.explain(torch.nn.Linear(2, 1), torch.tensor([[1.0, 2.0], [3.0, torch.nan]]))
        >>> cause.phase, cause.input, cause.samples
        ('input', 'batch', (1,))
    """

    phase: Phase | None = None
    op: str | None = None
    module: str | None = None
    file: str | None = None
    line: int | None = None
    input: str | None = None
    samples: tuple[int, ...] = ()
    indices: tuple[int, ...] = ()
    ids: tuple[str | int, ...] = ()
    hint: str | None = None
    repeated: bool | None = None
    host: str | None = None
    device: str | None = None
    # Worded on the rank at fault, whose source files the main process may not have.
    _what: str = field(default="unknown", repr=False, compare=False)  # the row "cause"
    _where: str = field(default="", repr=False, compare=False)  # the row "at"
    _dataset: str = field(default="", repr=False, compare=False)  # the one that ``indices`` are of
    _digest: str = field(default="", repr=False, compare=False)  # tells it from others of the same name
    # The causes in the step's other micro-batches and ranks, and whether records may still be missing.
    _more: tuple[Cause, ...] = field(default=(), repr=False, compare=False)
    _is_partial: bool = field(default=False, repr=False, compare=False)
    # What diagnosis decides by, so that it never reads the words above. It is an InitVar in order to stay
    # out of ``dataclasses.fields``, which the incident log stores. ``dataclasses.replace`` carries it over.
    _kind: InitVar[Literal["unknown", "found", "no labels", "diverged"]] = "unknown"
    _proved: InitVar[Proved] = Proved()  # read it with ``proved``

    def __post_init__(self, _kind: str, _proved: Proved) -> None:
        object.__setattr__(self, "_kind", _kind)
        object.__setattr__(self, "_proved", _proved)

    def __str__(self) -> str:
        others: dict[str, list[Cause]] = {}
        for each in self._more:
            others.setdefault(each._dataset, []).append(each)
        unnamed = sum(len(each.samples) for each in self._more if not (each.indices or each.ids))
        also = [
            *map(named_records, others.values()),
            f"{counted(unnamed, 'row')} of other batches" * bool(unnamed),
        ]
        rows = {
            "cause": self._what,
            "at": self._where,
            "module": self.module,
            "sample": self.samples and f"{plural('row', self.samples)} of the batch",
            "dataset": named_records([self]),
            "also": "; ".join(filter(None, also)),
            "note": self._is_partial and MAY_BE_SHORT,
            "hint": self.hint,
        }
        return "\n".join(row(label, text) for label, text in rows.items() if text)


def is_file_name(name: object) -> bool:
    return isinstance(name, str) and re.search(r"\.[A-Za-z]\w{0,7}\Z", name) is not None


def named_records(causes: Sequence[Cause]) -> str:
    """Word the indices and the ids of causes whose records are of one dataset."""
    indices = [index for cause in causes for index in cause.indices]
    ids, dataset = tuple(name for cause in causes for name in cause.ids), causes[0]._dataset or "dataset"
    if not indices:
        return f"{plural('id', ids)} in the {dataset}" if ids else ""
    names = f": {listed(ids, 4)}" if ids else ""
    return f"{'indices' if len(indices) > 1 else 'index'} {listed(indices)} in the {dataset}{names}"


def without_places(what: str) -> str:
    """Cut a cause's first row short of the places in the batch and the rank, which are one incident's."""
    return re.split(r" at \[|, on rank |: rows? \d", what)[0]


def without_records(cause: Cause) -> Cause:
    """Return the part of a cause that also holds for another batch."""
    return replace(cause, samples=(), indices=(), ids=(), _dataset="", _more=(), _is_partial=False)


def proved(cause: Cause) -> Proved:
    """Return what has been proved about a cause."""
    return vars(cause).get("_proved", Proved())


@dataclass(frozen=True, kw_only=True)
class Incident:
    """One bad step, failed audit or other non-finite value, and what was done. ``str()`` gives the message.

    Attributes:
        step: How many optimizer steps the guard had seen before this one. The message gives the framework's
            own number instead, where it has one.
        action: What the guard did.
        reasons: What was wrong, such as ``"loss"``, ``"gradients"``, ``"weights"`` or ``"spike"``.
        parameters: The non-finite elements of each gradient before clipping, by the parameter's name. For an
            audit, those of the weight and its optimizer state.
        ranks: The ranks on which the fault arose, or empty if that is not known.
        cause: Where it came from, or ``None`` if diagnosis is off or out of budget.
        capture: The path of a file for ``load_capture``, if ``capture=N`` saved this step.
        time: When it happened, in Unix seconds.
        epoch: The framework's epoch, or ``None`` where the guard does not know it.
        host: The machine of the process that holds this record. The one at fault is ``cause.host``.

    Examples:
        >>> import torch, nanguard
        >>> model = torch.nn.Linear(2, 1)
        >>> optimizer = torch.optim.Adam(model.parameters())
        >>> guard = nanguard.protect(model, optimizer)
        >>> model(torch.tensor([[1.0, torch.nan]])).mean().backward()
        >>> optimizer.step()
        >>> incident = guard.incidents[0]
        >>> incident.step, incident.action, incident.parameters
        (0, 'skipped', {'weight': Counts(nan=1, posinf=0, neginf=0)})
    """

    step: int
    action: Action
    reasons: tuple[str, ...] = ()
    parameters: Mapping[str, Counts] = field(default_factory=dict)
    ranks: tuple[int, ...] = ()
    cause: Cause | None = None
    capture: str | None = None
    time: float = field(default_factory=time.time, repr=False, compare=False)
    epoch: int | None = field(default=None, repr=False, compare=False)
    host: str = field(default_factory=socket.gethostname, repr=False, compare=False)
    _headline: str = field(default="", repr=False, compare=False)  # the first line of the message
    _shown_step: int | None = field(default=None, repr=False, compare=False)  # the number in the headline
    # Where a "noted" value was seen.
    _stage: Literal["training", "validation", "inference"] = field(
        default="training", repr=False, compare=False
    )

    def __str__(self) -> str:
        headline = self._headline or f"{self.action} step {self.step}: {listed(self.reasons)}"
        lines = [f"nanguard: {printable(headline)}"]
        if self.cause and self.action != "repaired":  # a repair follows the message that gave its cause
            lines.append(str(self.cause))
        if self.capture:
            load = f"args, kwargs = nanguard.load_capture({self.capture!r}, model)"
            lines.append(row("capture", f"to run this step again, call the watched function on  {load}"))
        return "\n".join(lines)


class NonFiniteError(RuntimeError):
    """The error with which the guard stops a run. In a step, every rank raises it.

    It is raised when a run has stopped learning, under ``policy="raise"``, and when the weights, buffers or
    optimizer state are non-finite and cannot be rolled back.

    Attributes:
        incident: What happened, with its cause.

    Examples:
        >>> import torch, nanguard
        >>> model = torch.nn.Linear(2, 1)
        >>> optimizer = torch.optim.Adam(model.parameters())
        >>> guard = nanguard.protect(model, optimizer, policy="raise")
        >>> model(torch.tensor([[1.0, torch.nan]])).mean().backward()
        >>> try:
        ...     optimizer.step()
        ... except nanguard.NonFiniteError as error:
        ...     print(error.incident.cause.phase)
        input
    """

    def __init__(self, incident: Incident) -> None:
        super().__init__(incident)
        self.incident = incident


class Refusal(RuntimeError):
    """The error for a set-up that the guard cannot protect, and that must not look protected."""

    def __init__(self, what: str, reason: str) -> None:
        super().__init__(what, reason)
        self.what, self.reason = what, reason

    def __str__(self) -> str:
        return printable(f"nanguard cannot guard {self.what}: {self.reason}")


def describe_error(error: BaseException) -> str:
    """Return an error's type and the first line of its message, which may be empty."""
    line = str(error).partition("\n")[0].removesuffix(", but found invalid values:")
    return f"{type(error).__name__}: {line}" if line else type(error).__name__
