"""Puts what was found into words: what happened, and what usually fixes it."""

from __future__ import annotations

import linecache
import os
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nanguard._core.training import Training
from nanguard._diagnosis.tensors import columns_in, wholly_nan_rows
from nanguard._diagnosis.trace.dispatch import DOMAINS
from nanguard._diagnosis.trace.provenance import FROM_PYTHON, InputRange, Site, Source
from nanguard._incident import Cause, listed, plural, proved

_EXP = frozenset({"exp", "exp2", "expm1", "cosh", "sinh"})
_LOG = frozenset({"log", "log2", "log10", "log1p", "xlogy", "logit"})
_ROOT = frozenset({"sqrt", "rsqrt"})
_DIVISION = frozenset({"div", "reciprocal"})
_LABEL_LOSSES = ("nll_loss", "cross_entropy")

EPS_UNDERFLOW = (
    "eps underflows to 0 in float16: keep the weights in float32 and use autocast. "
    "If they must be float16, use eps=1e-4 or more"
)
NORM_OVERFLOW = "the gradients are finite but enormous: look for an outlier or a missing normalisation"
OUTLIER = "look for a value that marks missing data, such as -9999, or for a sample that was not normalised"
NO_LABELS = (
    "all labels are ignored (-100), so the loss is a mean over nothing: truncation or masking has left no "
    "label to learn from. Raise the maximum length, or filter out such records"
)
LARGEST = "this input is the largest float, which nan_to_num makes of an Inf: give it posinf= and neginf="
_BAD_INPUT = "look at the code that made the input, as it was bad before the model ran"
_BAD_RECORD = "fix or drop such samples in the dataset, or the code that made the input from them"
_NAN_ROWS = "set these rows. Tokens that are added to a vocabulary and never initialised leave such rows"
_MOST_COLUMNS = 16


def is_overflow(source: Source) -> bool:
    """Return whether values that are merely too large would explain this source."""
    return bool(source.op) and source.op not in _LOG | _ROOT | _DIVISION and not source.empty_operand


def may_lack_labels(source: Source) -> bool:
    """Return whether this source could be a mean over no labels, which is 0/0."""
    is_mean = source.op in _DIVISION or (source.op or "").startswith(_LABEL_LOSSES)
    return "NaN" in source.kinds and (is_mean or source.empty_operand)


def known(what: str, **fields: Any) -> Cause:
    """Return a cause that has been found. A ``Cause`` that is built directly counts as unknown."""
    return Cause(**{"_what": what, "_kind": "found", **fields})


def kind_of(cause: Cause) -> Any:
    """Return "unknown", "found", or one of two findings that blame no one row: "no labels" and "diverged"."""
    return vars(cause).get("_kind", "unknown")


def is_known(cause: Cause) -> bool:
    return bool(kind_of(cause) != "unknown")


def if_known(cause: Cause | None) -> Cause | None:
    return cause if cause and is_known(cause) else None


def with_note(cause: Cause, note: str) -> Cause:
    """Return the cause with a note added to its hint."""
    return replace(cause, hint=f"{cause.hint} ({note})" if cause.hint else note)


def with_proof(cause: Cause, **facts: Any) -> Cause:
    """Return the cause with these fields of ``Proved`` set."""
    return replace(cause, _proved=replace(proved(cause), **facts))


def with_record_advice(cause: Cause) -> Cause:
    """Point a bad input's hint at the dataset, once a record is named. A reward or a latent has none."""
    if cause.hint and (cause.indices or cause.ids):
        return replace(cause, hint=cause.hint.replace(_BAD_INPUT, _BAD_RECORD))
    return cause


def _wholly_nan(rows: tuple[int, ...], name: str) -> str:
    return f"{plural('row', rows)} of {name} {'are' if len(rows) > 1 else 'is'} wholly NaN"


def with_input_details(cause: Cause, tensor: Tensor) -> Cause:
    """Add to the cause of a non-finite input its guilty columns, and whether whole samples are NaN."""
    if (
        tensor.layout is not torch.strided
        or tensor.is_nested
        or (bad := ~tensor.detach().isfinite()).ndim == 0
    ):
        return cause
    if not bad.any():
        return cause
    if cause.samples and max(cause.samples) < len(bad) and bad[list(cause.samples)].any():
        bad = bad[list(cause.samples)]  # other rows may be padded with NaN, and innocent
    columns = columns_in(bad)
    cause = with_proof(cause, rows=bool(cause.samples), columns=columns[:_MOST_COLUMNS])
    if tensor.numel() == 1 and tensor.isnan().all():
        return with_note(cause, "it has one element, and std() and var() of one element are NaN")
    if not (rows := wholly_nan_rows(tensor)) or not cause.input:
        return cause
    hint = "the whole sample is NaN, as after a failed read, or a division by its own spread of 0"
    hint = f"{hint}; {cause.hint}" if cause.hint else hint
    if len(rows) == len(tensor):
        return replace(cause, _what=f"{cause.input} is wholly NaN")
    return replace(cause, hint=hint, _what=f"NaN in {cause.input}: {_wholly_nan(rows, 'it')}")


def outside_domain(op: str, given: InputRange) -> str:
    """Return the hint for an input that an op has no answer for. To clamp it would hide the mistake."""
    return (
        f"{given.path} ranges from {given.low:.3g} to {given.high:.3g}, and reaches {op}, which needs "
        f"values {DOMAINS[op]}: check the data, and how it was scaled or normalised"
    )


def about_tensor(tensor: str, what: str, training: Training | None = None) -> Cause:
    """Return a cause that names only the module that holds the tensor called ``tensor``.

    With ``training``, it also says which rows of a parameter are wholly NaN, if only some are.
    """
    cause = known(what, module=tensor.rpartition(".")[0] or None)
    held = (
        [each for each in training.parameters if training.names.get(id(each)) == tensor] if training else []
    )
    if held and (rows := wholly_nan_rows(held[0])) and len(rows) < len(held[0]):
        return replace(cause, hint=_NAN_ROWS, _what=f"{what}: {_wholly_nan(rows, 'it')}")
    return cause


def about_update(training: Training, name: str) -> Cause:
    """Return the cause for a parameter that the optimizer made non-finite from finite gradients."""
    hint = "check the learning rate and eps, and for gradients that are exactly 0 or enormous"
    for group in (group for optimizer in training.optimizers for group in optimizer.param_groups):
        if any(training.names.get(id(p)) == name and p.dtype is torch.float16 for p in group["params"]):
            eps = group.get("eps")
            underflows = isinstance(eps, float) and eps < 3e-8
            hint = EPS_UNDERFLOW if underflows else "float16 overflows above 65504: use bfloat16"
    what = f"an update made {name} or its optimizer state non-finite, from finite gradients"
    return replace(about_tensor(name, what), phase="optimizer", hint=hint)


def _hint(source: Source, dead_branch: bool) -> str | None:
    """Return the usual fix for the op at fault.

    ``dead_branch`` says that ``torch.where`` discards its result.
    """
    op, is_nan, is_half = source.op or "", "NaN" in source.kinds, source.dtype is torch.float16
    if dead_branch:
        return "torch.where discards this branch, but backward still runs through it: make its input safe too"
    if source.empty_operand:
        return f"0/0: {op} was given an empty selection: leave the term out then, or sum and clamp the count"
    if source.outside_domain and source.phase == "forward" and op in DOMAINS:
        return outside_domain(op, source.outside_domain)
    if source.from_mask:
        if source.masked_row:
            return "a row is fully masked: keep one position visible, or fill with finfo.min and not -inf"
        return (
            "an Inf written as a mask met arithmetic (0 * inf, inf - inf): select with masked_fill or where"
        )
    if op in _EXP:
        return f"clamp the argument before {op}, or stay in log space" + "; float16 overflows at 11" * is_half
    small = "; in float16 an eps below 1e-7 underflows to 0" * is_half
    if op in _LOG:
        hint = "log at 0 or below: clamp the argument with a small eps, or use log_softmax or logsigmoid"
        if source.dtype and source.dtype.is_floating_point:  # so a clamp that is there may do nothing
            hint += f"; here 1 - eps rounds to 1 for an eps below {torch.finfo(source.dtype).eps / 4:.0e}"
        return hint + small
    if op in _ROOT:
        return (
            f"sqrt at 0 has an infinite slope, and below 0 no value: add a small eps inside the root{small}"
        )
    if op in _DIVISION:
        what = "0/0" if is_nan else "division by 0 or nearly 0"
        return f"{what}: clamp the denominator, such as an empty mask's sum or a zero norm{small}"
    if op.startswith(_LABEL_LOSSES) and is_nan:
        return "the mean is over nothing, as when all labels are ignored or weigh 0: clamp the count"
    if op in ("std", "var", "std_mean", "var_mean") and is_nan:
        return "the spread of one element, or of equal ones, is not defined: drop_last=True, or correction=0"
    if op in ("linalg_vector_norm", "vector_norm", "norm") and source.phase == "backward":
        return "a norm has no second derivative at 0: use (x.square().sum() + eps).sqrt()"
    if op in ("angle", "atan2") and source.phase == "backward":
        return f"{op} has no slope at 0, and overflows near it: add a small eps, or mask the tiny magnitudes"
    if op.startswith(("linalg_svd", "linalg_eig")) and source.phase == "backward":
        return (
            "the vectors have no derivative where two singular or eigenvalues are equal: add a little noise"
        )
    if "ctc" in op and not is_nan:
        return "a target is longer than its input allows: filter such samples, or pass zero_infinity=True"
    if op in ("acos", "asin", "atanh", "acosh"):
        return f"{op} has an infinite slope at 1, and no value beyond: clamp the argument a little inside"
    if is_half and not is_nan:
        return "float16 overflows above 65504: compute this part in float32, or use bfloat16"
    if op == "pow":
        return "pow overflowed, or has a fractional exponent and a base at or below 0: clamp the base"
    return None


def _quote_line(site: Site) -> str:
    """Return a site's file, line, function and code, as the "at" row shows them."""
    if site.file is None or site.line is None:
        return ""
    text = linecache.getline(site.file, site.line).strip()
    return f"{os.path.basename(site.file)}:{site.line} in {site.function}" + (f":  {text}" if text else "")


def describe(source: Source, discarded_by_where: Collection[Site] = ()) -> Cause:
    """Return the cause that a traced source stands for."""
    value, site = listed(source.kinds), source.site
    if source.phase == "input":
        return known(f"{value} in {source.input}", phase="input", input=source.input, hint=_BAD_INPUT)
    if source.unseen:
        made = f", allocated at {_quote_line(site)}" if site.file else ""
        hint = f"a custom kernel, which cannot be traced, or nothing at all wrote to this memory{made}"
        return Cause(hint=hint, _what=f"unknown: {value} appeared in memory that no op had written it to")
    if source.stored_in:
        cause = known(f"{source.stored_in} held {value} before the step", module=site.module)
        if source.rows:
            return replace(cause, hint=_NAN_ROWS, _what=f"{cause._what}: {_wholly_nan(source.rows, 'it')}")
        return cause
    if source.outside_torch:
        hint = (
            "look at the Python or numpy code on the way to the result: numpy.seterr(all='raise') stops at it"
        )
        return known("the result holds a NaN or an Inf that did not come from a tensor", hint=hint)
    if source.phase is None:
        return Cause(_what=f"unknown: {value} came from a tensor that no traced op had made")
    if source.deliberate:
        hint = (
            f"a masked position was selected; the mask is written at {_quote_line(site) or 'an unknown line'}"
        )
        return known(f"a constant {value} reached the loss", phase=source.phase, hint=hint)
    overflowed = source.op in _EXP and "NaN" not in source.kinds
    verb = f"overflowed to {value.lower()}" if overflowed else f"gave {value}"
    cause = known(
        f"{source.op or 'an op'} {verb} in {source.phase}",
        phase=source.phase,
        op=source.op,
        module=site.module,
        file=site.file,
        line=site.line,
        hint=_hint(source, site.file is not None and site in discarded_by_where),
        _where=_quote_line(site),
    )
    if source.op in FROM_PYTHON:  # which only carries the value into torch
        hint = "it was written as a constant, or computed outside torch, before this tensor was made"
        return replace(cause, op=None, hint=hint, _what=f"{value} came from a Python number or a numpy array")
    return cause
