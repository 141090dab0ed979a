"""Holds every use of DeepSpeed's internals. It works on a live engine, and imports nothing of DeepSpeed."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from nanguard._incident import Refusal
from nanguard._patches import replaced
from nanguard._torch.modules import is_a

_SCALER_STATE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


class EngineScaler:
    """DeepSpeed's float16 loss scale, under the names that a GradScaler has for it."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer

    @property
    def _holder(self) -> Any:
        """The object that has the scale. It differs by stage and by release, and a resume replaces it."""
        optimizer = self._optimizer
        return getattr(optimizer, "loss_scaler", None) or getattr(optimizer, "loss_scale_config", optimizer)

    def get_scale(self) -> float:
        return float(self._holder.cur_scale)

    def floor(self) -> float:
        """Return the scale at which an overflow would end the run. A static scale is its own floor."""
        floors = (getattr(self._holder, name, None) for name in ("min_scale", "min_loss_scale"))
        return next((each for each in floors if each is not None), self.get_scale())

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self._holder).items() if name in _SCALER_STATE}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self._holder).update(state)


class Engine:
    """Gives the guard a DeepSpeed engine's gradients, and a way to skip its step.

    It refuses what it cannot skip.

    Attributes:
        scaler: Its loss scale, in float16.
        partitions: Whether it keeps the gradients itself, so that ``.grad`` is ``None``.
        offloads: Whether the optimizer, and so the gradients that it applies, are in host memory.
    """

    def __init__(self, engine: Any) -> None:
        self.engine = engine
        self.optimizer = optimizer = engine.optimizer
        self._stage3 = is_a(optimizer, "DeepSpeedZeroOptimizer_Stage3")
        self._bf16 = is_a(optimizer, "BF16_Optimizer")
        self.partitions = self._stage3 or is_a(optimizer, "DeepSpeedZeroOptimizer") or self._bf16
        scalers = ((engine, "torch_autocast_z0_gradscaler"), (optimizer, "torch_autocast_gradscaler"))
        if any(getattr(owner, name, None) for owner, name in scalers):
            reason = 'it steps a GradScaler out of reach. Use its "fp16" section, or bfloat16'
            raise Refusal("DeepSpeed's torch_autocast in float16", reason)
        is_on_disk = getattr(optimizer, "swap_optimizer", False)
        steps_early = is_a(optimizer, "SuperOffloadOptimizer_Stage3", "ReflowOptimizer_Stage3")
        if is_on_disk or steps_early or getattr(optimizer, "zenflow", False):
            reason = 'its gradients are out of reach, or applied early. Use a plain offload to "cpu"'
            raise Refusal("an offload to NVMe, ZenFlow, SuperOffload or Reflow", reason)
        if is_a(engine, "PipelineEngine"):
            raise Refusal("DeepSpeed's pipeline engine", "it steps where the guard cannot intervene")
        self.scaler = EngineScaler(optimizer) if engine.fp16_enabled() else None
        self.offloads = any(getattr(optimizer, name, False) for name in ("cpu_offload", "offload_optimizer"))

    def gradients(self) -> list[tuple[Tensor, Tensor]]:
        """Pair each parameter with this rank's part of its reduced gradient."""
        optimizer = self.optimizer
        if self.offloads:
            return list(self._offloaded_gradients())
        if self._bf16:
            groups, parts = optimizer.bf16_groups, dict(enumerate(optimizer.fp32_groups_gradients))
        else:
            groups = optimizer.fp16_groups if self._stage3 else optimizer.params_in_partition
            parts = optimizer.averaged_gradients
        # A partition may end in padding, which has no parameter.
        pairs = (
            pair for i, group in enumerate(groups) for pair in zip(group, parts.get(i) or (), strict=False)
        )
        return [(parameter, gradient) for parameter, gradient in pairs if gradient is not None]

    def _offloaded_gradients(self) -> Iterator[tuple[Tensor, Tensor]]:
        optimizer, device = self.optimizer, self.engine.device
        torch.get_device_module(device).synchronize(device)  # they may still be on their way to the host
        if self._stage3:
            groups, masters = optimizer.fp16_groups, optimizer.fp32_partitioned_groups_flat
        else:
            groups, masters = optimizer.params_in_partition, optimizer.single_partition_of_fp32_groups
        for parameter in (each for group in groups for each in group):
            if (key := optimizer.get_param_id(parameter)) in optimizer.norm_for_param_grads:
                group, *_, start, size = optimizer.grad_position[key]
                yield parameter, masters[group].grad.view(-1).narrow(0, start, size)

    def offloaded_norms(self) -> list[Tensor]:
        """List the norm that each offloaded gradient has left on the device. A clean step reads no more."""
        return list(self.optimizer.norm_for_param_grads.values())

    @property
    def gradients_are_whole(self) -> bool:
        return not self.partitions or self._bf16

    @property
    def runs_alone(self) -> bool:
        """Whether one rank's module, called past the engine, computes what the engine does."""
        engine = self.engine
        return not (self._stage3 or engine.mpu or engine.torch_autocast_enabled())

    def stand_ins(self) -> dict[str, Callable[..., Any]]:
        """Return replacements for the engine's methods in a replay, which must not time or reduce."""
        return {
            "forward": lambda engine, *args, **kwargs: engine.module(*args, **kwargs),
            "_forward_prologue": lambda *_: None,
            "_forward_epilogue": lambda *_: None,
        }

    def master_weights(self) -> list[Tensor]:
        """List the float32 weights that ZeRO 3 keeps out of its parameter groups between steps."""
        return list(self.optimizer.fp32_partitioned_groups_flat) if self._stage3 else []

    def drop_gathered_weights(self) -> None:
        """Have ZeRO 3 gather its small, persistent parameters anew, after a rollback."""
        if self._stage3:
            for parameter in self.engine.module.parameters():
                parameter.ds_active_sub_modules.clear()
                parameter.partition(has_been_updated=False)

    def mark(self, skipped: bool) -> None:
        """Set the flag by which the engine holds its scheduler back, and which Accelerate reports."""
        self.optimizer.overflow = skipped

    @contextmanager
    def with_mended_gradients(self) -> Iterator[None]:
        """Have ``engine.step`` go by offloaded gradients as they are now, not as it saw them in backward."""
        optimizer, norms = self.optimizer, self.optimizer.norm_for_param_grads
        for parameter, gradient in self._offloaded_gradients():
            norm = norms[optimizer.get_param_id(parameter)]
            norm.copy_(torch.linalg.vector_norm(gradient, dtype=norm.dtype))
        with replaced(optimizer, "has_overflow", lambda *args, **kwargs: False):
            yield

    @contextmanager
    def skipping(self) -> Iterator[None]:
        """Steer ``engine.step`` down its own overflow path, the only one that cleans up fully."""
        optimizer = self.optimizer

        def skip(*args: Any, **kwargs: Any) -> None:
            self.mark(True)
            if self._stage3:
                optimizer._pre_step()
                optimizer._partition_all_parameters()
                optimizer._overflow_clean_up(optimizer.loss_scale)

        with ExitStack() as stack:
            if self.partitions and not self._stage3 and not self._bf16:
                stack.enter_context(replaced(optimizer, "check_grad_overflow", True))
                stack.enter_context(replaced(optimizer, "has_overflow", lambda *args, **kwargs: True))
                stack.enter_context(replaced(optimizer, "_update_scale", lambda *args, **kwargs: None))
            else:
                stack.enter_context(replaced(optimizer, "step", skip))
            yield
