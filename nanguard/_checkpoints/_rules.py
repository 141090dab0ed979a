"""Decides whether the NaN or Inf in a tensor makes its checkpoint poisoned, or is harmless.

A file does not say what a tensor is for, so the rules go by its place, its name and its values. What they do
not recognise counts as poisoned, because a missed NaN costs more than a false alarm.

A mask or a bound is known by the last part of its name, and a mask also by holding only -Inf and one finite
value. Among a callback's state only single numbers are scores: larger tensors there count as weights.
"""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

from nanguard._checkpoints._tensors import AnyTensor, View, has_one_finite_value
from nanguard._incident import Counts


@dataclass(frozen=True)
class Place:
    """Where a value sits in a checkpoint."""

    keys: tuple[str, ...] = ()  # The keys, attribute names and indices that lead to it.
    in_state_dict: bool = False  # Among a module's parameters and buffers.
    in_optimizer: bool = False  # Under a dict that has `state` and `param_groups`.
    in_tensor: bool = False  # A part of a tensor, such as a quantised one's scale.
    plain: bool = False  # Python's numbers or a numpy scalar, outside an optimizer.
    trainable: bool = False  # Known only for pickled Parameters; a state dict does not say.

    @property
    def name(self) -> str:
        return "/".join(self.keys) or "(top level)"


def _word(words: str) -> re.Pattern[str]:
    """Return a pattern that finds any of the words as a whole part of a name."""
    return re.compile(rf"(?:^|[_/])(?:{words})(?:$|[_/\d])", re.IGNORECASE)


_SETTINGS = re.compile(
    r"(datamodule_)?hyper_parameters|_?hparams(_initial)?|(training_|train_)?args|config|cfg|loops|metrics|history"
)
_SCORE = _word("loss|losses|scores?|metrics?|history|acc|accuracy")
_NORMALISER = re.compile(
    r"normali[sz]|(^|[_/])(rms|norm_stats)($|[_/])|(^|[_/])(mean|var|variance|std)(/\d+)*$", re.IGNORECASE
)
_LIMIT = _word("clip|clamp|cap|threshold|until")
_RESULT = _word("rewards?|returns?|eval|val|test|results?|logs?|grad|time")
_BEST = _word("best")
_LEARNED = re.compile(r"(^|_)weights?($|_)|^running_(mean|var)$|^in_proj_bias$|^bias_[ih]h")
_MASK = re.compile(r"(mask|masks|causal|alibi|attn_bias|attention_bias|masked_bias)(_cache|_?\d+)?$")
_BOUND = _word("min|max|minimum|maximum|low|high|lower|upper|bounds?|limits?|best")
# The state of torch.optim's optimizers and transformers' Adafactor, and master weights: never Inf by design.
_MOMENT = re.compile(
    r"(max_)?exp_avg\w*|exp_inf|momentum_buffer|square_avg|grad_avg|acc_delta|sum|ax|prev|prev_flat_grad"
    r"|step_size|row_var|col_var|variance|step|mu|mu_product|eta|lr|(master|fp32)_(param|weight|copy)\w*"
)


def is_bookkeeping(place: Place) -> bool:
    """Return whether a value is among a run's settings, or in the state of a Lightning callback."""
    return _is_setting(place) or "callbacks" in place.keys[:1]


def is_worth_reporting(place: Place, counts: Counts) -> bool:
    """Return whether to mention a value at all. A plain Inf is only how Python says "no limit"."""
    return not place.plain or bool(counts.nan) or (_is_plain_state(place) and not _LIMIT.search(place.name))


def is_model_weight(place: Place, tensor: AnyTensor) -> bool:
    """Tell a model's tensors from an optimizer's state, and from arrays not named as weights."""
    leaf = _leaf(place)
    if place.in_optimizer or place.plain or _MOMENT.fullmatch(leaf.rpartition("/")[2]):
        return False
    return isinstance(tensor, View) or bool(_LEARNED.search(leaf)) or leaf.endswith(("bias", "kernel"))


def is_trained(place: Place, tensor: AnyTensor) -> bool:
    """Return whether a tensor is surely learned, and so is no mask, bound or statistic that may be huge."""
    leaf = _leaf(place)
    if place.in_optimizer or place.plain or leaf.startswith("running_"):
        return False
    is_named = _LEARNED.search(leaf) or (leaf == "bias" and len(tensor.shape) <= 1)
    return place.trainable or bool(
        is_named and not (_MASK.search(leaf) or _BOUND.search(leaf) or _is_setting(place))
    )


def reason_tolerated(place: Place, tensor: AnyTensor, counts: Counts) -> str | None:
    """Return why a tensor's NaN or Inf is harmless, or ``None`` if it is not."""
    leaf = _leaf(place)
    learned = bool(_LEARNED.search(leaf)) or (leaf == "bias" and len(tensor.shape) <= 1)
    single = math.prod(tensor.shape) == 1
    if _is_setting(place):
        return "a setting or a record of progress"
    # Only single numbers: a callback may also keep an average of the weights.
    if is_bookkeeping(place) and single and not learned:
        return "a callback's score"
    if place.plain and not _is_plain_state(place):
        return "a setting or a score, as it is a plain number"
    in_model = place.in_state_dict or place.in_optimizer or place.trainable or learned
    if not in_model and (
        (len(tensor.shape) <= 1 and _SCORE.search(place.name)) or (single and _BEST.search(place.name))
    ):
        return "a logged score"
    if counts.nan or place.trainable:
        return None
    if place.in_optimizer:
        key = next((key for key in reversed(place.keys) if not key.isdecimal()), "")
        return None if _MOMENT.fullmatch(key) else "optimizer state that may hold Inf by design"
    if learned or _MOMENT.fullmatch(leaf):
        return None
    if _BOUND.search(leaf):
        return "a bound or an observer's range"
    if _MASK.search(leaf) or (not counts.posinf and has_one_finite_value(tensor)):
        return "a mask"
    return None


def _leaf(place: Place) -> str:
    return place.keys[-1].rpartition(".")[2] if place.keys else ""


def _is_plain_state(place: Place) -> bool:
    """Return whether plain numbers are, by their name, weights or a normaliser's statistics."""
    if _is_setting(place) or any(words.search(place.name) for words in (_SCORE, _BEST, _BOUND)):
        return False
    name = next((key for key in reversed(place.keys) if not key.isdecimal()), "")
    is_learned = re.search(r"(^|\.)(weights?|bias)$", name)
    return bool(
        is_learned
        or "normali" in place.name
        or (_NORMALISER.search(place.name) and not _RESULT.search(place.name))
    )


def _is_setting(place: Place) -> bool:
    # The last key is the tensor's own name: a buffer may well be called `config`.
    return any(_SETTINGS.fullmatch(key) for key in place.keys[:-1])
