"""Holds every use of DeepSpeed's internals. It works on a live engine, and imports nothing of DeepSpeed."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from nanguard._incident import Refusal
from nanguard._patches import replaced
from nanguard._torch.modules import is_a


class Engine:
    """Gives the guard a DeepSpeed engine's gradients, and a way to skip its step.

    It refuses what it cannot skip.
    """

    def __init__(self, engine: Any) -> None:
        self.engine = engine
        self.optimizer = optimizer = engine.optimizer
        self._stage3 = is_a(optimizer, "DeepSpeedZeroOptimizer_Stage3")
        self._bf16 = is_a(optimizer, "BF16_Optimizer")
        self.partitions = self._stage3 or is_a(optimizer, "DeepSpeedZeroOptimizer") or self._bf16
        scalers = ((engine, "torch_autocast_z0_gradscaler"), (optimizer, "torch_autocast_gradscaler"))
        if engine.fp16_enabled() or any(getattr(owner, name, None) for owner, name in scalers):
            raise Refusal("DeepSpeed in float16", "it runs a loss scaler of its own. Use bfloat16")
        if getattr(optimizer, "cpu_offload", False) or getattr(optimizer, "offload_optimizer", False):
            raise Refusal("ZeRO with an offloaded optimizer", "its gradients are out of reach")
        if is_a(engine, "PipelineEngine"):
            raise Refusal("DeepSpeed's pipeline engine", "it steps where the guard cannot intervene")

    def gradients(self) -> list[tuple[Tensor, Tensor]]:
        """Pair each parameter with this rank's part of its reduced gradient.

        Under ZeRO, ``.grad`` is ``None``.
        """
        optimizer = self.optimizer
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
