"""Defines ``protect``, the guard for a loop of your own, and two checks that need no guard."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from nanguard._api import Attachment, BaseGuard, Watchable, is_a, takes_options
from nanguard._core.kernels import count_nonfinite, surely_finite, zero_nonfinite_elements_
from nanguard._incident import Counts, total
from nanguard._torch.modules import named_modules, named_parameters, own_modules, own_parameters


class Guard(BaseGuard):
    """The guard that ``protect`` returns. Do not make one yourself.

    The callbacks and the plugin have the same members. The callbacks lack ``watch`` and ``remove``.

    Examples:
        >>> import torch, nanguard
        >>> model = torch.nn.Linear(2, 1)
        >>> optimizer = torch.optim.Adam(model.parameters())
        >>> guard = nanguard.protect(model, optimizer)
        >>> compute_loss = guard.watch(lambda x: model(x.log()).mean())
        >>> compute_loss(-torch.ones(4, 2)).backward()
        >>> optimizer.step()
        >>> guard.incidents[0].cause.op, int(guard.metrics.compute()["skipped_steps"])
        ('log', 1)
    """

    _attached: Attachment | None = None

    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__(options)
        self._core.repairer.may_miss_loaders = True

    def _attachment(self) -> Attachment | None:
        return self._attached

    def watch(self, function: Watchable) -> Watchable:
        """Wrap the function that turns a batch into a loss, so that the guard can check and replay it.

        Under ``no_grad`` and in eval mode, a non-finite loss is logged as a validation result.

        Args:
            function: A function that returns the loss, a tuple that starts with it, or an object with a
                ``loss`` key or attribute. It must not step the optimizer. Or a ``DataLoader``, so that
                causes give the dataset indices of the samples at fault.

        Returns:
            The function to call in place of ``function``, or the same loader.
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
    """Guard a plain torch or Fabric loop: from now on, ``optimizer.step()`` skips a bad step on all ranks.

    Call it once, before the loop. A scheduler or EMA that the loop steps by itself still advances after a
    skip, unless the loop checks ``guard.step_was_skipped``.

    Args:
        model: The model, with or without its DDP or FSDP wrapper. Put several in an ``nn.ModuleDict``.
        optimizer: The optimizer, or a list of all that train the model.
        scaler: The loop's ``GradScaler``, which must be passed if there is one. Fabric's is found.
        process_group: The ranks that must agree. By default the model's DDP or mesh group, else the world.
        **options: The options that every integration takes, such as ``log_dir`` and ``policy``.

    Returns:
        The guard. You need not keep it, as the optimizer does.

    Raises:
        RuntimeError: If this set-up cannot be guarded, as with LBFGS. The message gives the reason.

    Examples:
        >>> import torch, nanguard
        >>> model = torch.nn.Linear(2, 1)
        >>> optimizer = torch.optim.Adam(model.parameters())
        >>> guard = nanguard.protect(model, optimizer)
        >>> model(torch.tensor([[1.0, torch.nan]])).mean().backward()
        >>> optimizer.step()
        >>> guard.step_was_skipped, bool(model.weight.isfinite().all())
        (True, True)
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
