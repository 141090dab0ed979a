"""The guard for any loop: plain torch, torchrun, Fabric."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from nanguard._adapter import Attachment, BaseGuard, Watchable, is_a, takes_options
from nanguard._incident import Counts, total
from nanguard._measure.kernels import count_nonfinite, surely_finite, zero_nonfinite_elements_
from nanguard._torch.modules import named_modules, named_parameters, own_modules, own_parameters


class Guard(BaseGuard):
    """What ``protect`` returns."""

    _attached: Attachment | None = None

    def _attachment(self) -> Attachment | None:
        return self._attached

    def watch(self, function: Watchable) -> Watchable:
        """Show the guard the function that turns a batch into a loss, to check and to replay.

        The function must not step the optimizer. Under ``no_grad`` it is only called through, and in eval
        mode a non-finite loss is noted. Watch a ``DataLoader`` too, to learn guilty samples' indices.
        """
        return self._watch(function)

    def remove(self) -> None:
        """Take the guard off the model and the optimizer. The counters stay readable."""
        if self._attached is not None:
            self._attached.close()
            self._attached = None
            self._core.loaders.stop()
            self._core.recorder.finish()


@takes_options
def protect(
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer],
    scaler: Any = None,
    process_group: Any = None,
    **options: Any,
) -> Guard:
    """Guard a training loop with no edit to it. The optimizer keeps the guard alive.

    A loop with a ``GradScaler`` must pass it. ``process_group`` defaults to the model's DDP or mesh
    group, and else to the world.
    """
    guard = Guard(options)
    optimizers = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
    if not isinstance(model, nn.Module):
        raise TypeError(f"nanguard.protect: model must be a torch.nn.Module, not {type(model).__name__}")
    if not optimizers or not all(
        hasattr(each, "param_groups") and hasattr(each, "step") for each in optimizers
    ):
        raise TypeError(
            f"nanguard.protect: optimizer must be an optimizer or a list of them, not {optimizer!r}"
        )
    if scaler is None and is_a(first := optimizers[0], "_FabricOptimizer"):
        scaler = getattr(vars(first)["_strategy"].precision, "scaler", None)
    if scaler is not None and not hasattr(scaler, "unscale_"):
        raise TypeError(f"nanguard.protect: scaler must be a GradScaler, not {type(scaler).__name__}")
    guard._attached = Attachment(  # noqa: SLF001
        guard._core,  # noqa: SLF001
        [model],
        optimizers,
        advice="Give protect a list of all the optimizers",
        follows=[model],
        scaler=scaler,
        process_group=process_group,
    )
    return guard


@dataclass(frozen=True, kw_only=True)
class ScanReport:
    """``parameters`` holds the counts of each gradient that has a NaN or an Inf."""

    parameters: Mapping[str, Counts]

    @property
    def finite(self) -> bool:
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
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"nanguard.scan takes a torch.nn.Module, not {type(model).__name__}")
    if surely_finite([gradient for p in _every_parameter(model) if (gradient := p.grad) is not None]):
        return ScanReport(parameters={})
    gradients = {n: p.grad for n, p in named_parameters(named_modules([model])) if p.grad is not None}
    found = zip(gradients, count_nonfinite(list(gradients.values())), strict=True)
    return ScanReport(parameters={name: counts for name, (counts, _) in found if total(counts)})


def zero_nonfinite_(parameters: Tensor | Iterable[Tensor]) -> int:
    """Set the NaN, +Inf and -Inf elements of the parameters' gradients to 0, and return how many.

    This is no skip: momentum and weight decay still move the weights on a zero gradient.
    """
    parameters = [parameters] if isinstance(parameters, Tensor) else parameters
    gradients = list({id(p): p.grad for p in parameters if p.grad is not None}.values())
    changes = [total(counts) for counts, _ in count_nonfinite(gradients)]
    zero_nonfinite_elements_(list(compress(gradients, changes)))
    return sum(changes)
