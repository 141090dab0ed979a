"""Defines two checks that need no guard."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import compress

from torch import Tensor, nn

from nanguard._core.kernels import count_nonfinite, surely_finite, zero_nonfinite_elements_
from nanguard._incident import Counts, total
from nanguard._torch.modules import named_modules, named_parameters, own_modules, own_parameters


@dataclass(frozen=True, kw_only=True)
class ScanReport:
    """What ``scan`` has found.

    Attributes:
        parameters: The counts of each gradient that has a NaN or an Inf, by the parameter's name.

    Examples:
        >>> import torch, nanguard
        >>> report = nanguard.scan(torch.nn.Linear(2, 1))
        >>> report.finite, report.parameters
        (True, {})
    """

    parameters: Mapping[str, Counts]

    @property
    def finite(self) -> bool:
        """Whether every gradient is finite."""
        return not self.parameters


def _every_parameter(model: nn.Module) -> Iterable[Tensor]:
    """As ``model.parameters()``, without the time that it spends on names."""
    modules, seen = [model], {model}
    for module in modules:
        for child in own_modules(module).values():
            if child is not None and child not in seen:
                seen.add(child)
                modules.append(child)
    return {id(p): p for module in modules for p in own_parameters(module).values() if p is not None}.values()


def scan(model: nn.Module) -> ScanReport:
    """Report the NaN and Inf elements in a model's gradients, and change nothing.

    Call it before clipping, which spreads one NaN to every gradient. It sees this rank's shards only.

    Args:
        model: The model, after backward.

    Returns:
        The counts by parameter. A complex element counts as two.

    Examples:
        >>> import torch, nanguard
        >>> model = torch.nn.Linear(2, 1)
        >>> model(torch.tensor([torch.inf, 1.0])).backward()
        >>> nanguard.scan(model).parameters
        {'weight': Counts(nan=0, posinf=1, neginf=0)}
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"nanguard.scan takes a torch.nn.Module, not {type(model).__name__}")
    if surely_finite([gradient for p in _every_parameter(model) if (gradient := p.grad) is not None]):
        return ScanReport(parameters={})
    gradients = {n: p.grad for n, p in named_parameters(named_modules([model])) if p.grad is not None}
    found = zip(gradients, count_nonfinite(list(gradients.values())), strict=True)
    return ScanReport(parameters={name: counts for name, (counts, _) in found if total(counts)})


def zero_nonfinite_(parameters: Tensor | Iterable[Tensor]) -> int:
    """Set the NaN, +Inf and -Inf elements of the parameters' gradients to 0.

    This does not skip the step: momentum and weight decay still move the weights on a zero gradient. A
    gradient that is finite is not written to.

    Args:
        parameters: One parameter, or an iterable of them.

    Returns:
        How many elements were set, in this rank's shards. A complex element counts as two.

    Examples:
        >>> import torch, nanguard
        >>> model = torch.nn.Linear(2, 1)
        >>> model(torch.tensor([torch.inf, 1.0])).backward()
        >>> nanguard.zero_nonfinite_(model.parameters()), model.weight.grad
        (1, tensor([[0., 1.]]))
    """
    parameters = [parameters] if isinstance(parameters, Tensor) else parameters
    gradients = list({id(p): p.grad for p in parameters if p.grad is not None}.values())
    changes = [total(counts) for counts, _ in count_nonfinite(gradients)]
    zero_nonfinite_elements_(list(compress(gradients, changes)))
    return sum(changes)
