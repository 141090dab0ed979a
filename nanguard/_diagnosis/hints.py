"""Words for a birth: what happened, and what usually mends it."""

from __future__ import annotations

import linecache
import os
from collections.abc import Collection
from dataclasses import replace

import torch

from nanguard._diagnosis.lineage import Birth
from nanguard._diagnosis.sites import Site
from nanguard._incident import Cause, listed

_EXP = frozenset({"exp", "exp2", "expm1", "cosh", "sinh"})
_LOG = frozenset({"log", "log2", "log10", "log1p", "xlogy", "logit"})
_ROOT = frozenset({"sqrt", "rsqrt"})
_DIVISION = frozenset({"div", "reciprocal"})
_LABEL_LOSSES = ("nll_loss", "cross_entropy")

EPS_UNDERFLOW = "eps underflows to 0 in float16: use eps=1e-4 or more, or keep the weights in float32"
NORM_OVERFLOW = "the gradients are finite but enormous: look for an outlier or a missing normalisation"
NO_LABELS = (
    "all labels are ignored (-100), so the loss is a mean over nothing: truncation or masking has left no "
    "label to learn from. Raise the maximum length, or filter out such records"
)
LARGEST = "this input is the largest float, which nan_to_num makes of an Inf: give it posinf= and neginf="
_BAD_INPUT = (
    "it was there before the model ran: mend or drop this sample in the dataset, "
    "or look at the code that made the input, such as preprocessing or a frozen encoder"
)


def is_overflow(birth: Birth) -> bool:
    """Whether values that are merely too large would explain it."""
    return bool(birth.op) and birth.op not in _LOG | _ROOT | _DIVISION and not birth.over_nothing


def may_lack_labels(birth: Birth) -> bool:
    is_mean = birth.op in _DIVISION or (birth.op or "").startswith(_LABEL_LOSSES)
    return "NaN" in birth.kinds and (is_mean or birth.over_nothing)


def noted(cause: Cause, note: str) -> Cause:
    return replace(cause, hint=f"{cause.hint} ({note})" if cause.hint else note)


def about(tensor: str, what: str) -> Cause:
    return Cause(module=tensor.rpartition(".")[0] or None, _what=what)


def _hint(birth: Birth, dead_branch: bool) -> str | None:
    op, is_nan, is_half = birth.op or "", "NaN" in birth.kinds, birth.dtype is torch.float16
    if dead_branch:
        return "torch.where discards this branch, but backward still runs through it: make its input safe too"
    if birth.over_nothing:
        return f"0/0: {op} was given an empty selection: leave the term out then, or sum and clamp the count"
    if birth.from_mask:
        if "softmax" in op or "attention" in op or op == "logsumexp":
            return "a row is fully masked: keep one position visible, or fill with finfo.min and not -inf"
        return (
            "an Inf written as a mask met arithmetic (0 * inf, inf - inf): select with masked_fill or where"
        )
    if op in _EXP:
        return f"clamp the argument before {op}, or stay in log space" + "; float16 overflows at 11" * is_half
    small = "; in float16 an eps below 1e-7 underflows to 0" * is_half
    if op in _LOG:
        return (
            f"log at 0 or below: clamp the argument with a small eps, or use log_softmax or logsigmoid{small}"
        )
    if op in _ROOT:
        return (
            f"sqrt at 0 has an infinite slope, and below 0 no value: add a small eps inside the root{small}"
        )
    if op in _DIVISION:
        what = "0/0" if is_nan else "division by 0 or nearly 0"
        return f"{what}: clamp the denominator, such as an empty mask's sum or a zero norm{small}"
    if op.startswith(_LABEL_LOSSES) and is_nan:
        return "all labels are ignored, so the mean is over nothing: drop such batches, or clamp the count"
    if op in ("std", "var", "std_mean", "var_mean") and is_nan:
        return "the spread of one element, or of equal ones, is not defined: drop_last=True, or correction=0"
    if op in ("linalg_vector_norm", "vector_norm", "norm") and birth.phase == "backward":
        return "a norm has no second derivative at 0: use (x.square().sum() + eps).sqrt()"
    if "ctc" in op:
        return "a target is longer than its input allows: filter such samples, or pass zero_infinity=True"
    if op in ("acos", "asin", "atanh", "acosh"):
        return f"{op} has an infinite slope at 1, and no value beyond: clamp the argument a little inside"
    if is_half and not is_nan:
        return "float16 overflows above 65504: compute this part in float32, or use bfloat16"
    if op == "pow":
        return "pow overflowed, or has a fractional exponent and a base at or below 0: clamp the base"
    return None


def source_of(site: Site) -> str:
    if site.file is None or site.line is None:
        return ""
    text = linecache.getline(site.file, site.line).strip()
    return f"{os.path.basename(site.file)}:{site.line} in {site.function}" + (f":  {text}" if text else "")


def describe(birth: Birth, discarded_by_where: Collection[Site] = ()) -> Cause:
    value, site = listed(birth.kinds), birth.site
    if birth.phase == "input":
        return Cause(phase="input", input=birth.input, hint=_BAD_INPUT, _what=f"{value} in {birth.input}")
    if birth.unseen:
        made = f", allocated at {source_of(site)}" if site.file else ""
        hint = f"a custom kernel, which cannot be seen into, or nothing at all wrote to this memory{made}"
        return Cause(hint=hint, _what=f"unknown: {value} appeared in memory that no op had written it to")
    if birth.stored_in:
        return Cause(module=site.module, _what=f"{birth.stored_in} held {value} before the step")
    if birth.phase is None:
        return Cause(_what=f"unknown: {value} came from a tensor that no traced op had made")
    if birth.deliberate:
        hint = f"a masked position was selected; the mask is written at {source_of(site) or 'a line unknown'}"
        return Cause(phase=birth.phase, hint=hint, _what=f"a constant {value} reached the loss")
    overflowed = birth.op in _EXP and "NaN" not in birth.kinds
    verb = f"overflowed to {value.lower()}" if overflowed else f"gave {value}"
    return Cause(
        phase=birth.phase,
        op=birth.op,
        module=site.module,
        file=site.file,
        line=site.line,
        hint=_hint(birth, site.file is not None and site in discarded_by_where),
        _what=f"{birth.op or 'an op'} {verb} in {birth.phase}",
        _where=source_of(site),
    )
