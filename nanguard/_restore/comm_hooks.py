"""DDP's compressing hooks carry an error term from step to step, and one bad gradient would stay in it."""

from __future__ import annotations

from nanguard._incident import total
from nanguard._measure.kernels import count_nonfinite, zero_nonfinite_elements_
from nanguard._torch.distributed import comm_hook_states
from nanguard._torch.modules import is_a
from nanguard._training import Setup
from nanguard._tree import tensors_in


def mend_comm_hooks(setup: Setup) -> None:
    """Every rank must call it, as PowerSGD's ranks have to start again from the same random matrices."""
    for state in (state for ddp in setup.ddp for state in comm_hook_states(ddp)):
        if is_a(state, "PowerSGDState"):
            for memory in (state.error_dict, state.p_memory_dict, state.q_memory_dict):
                memory.clear()
            continue
        held = tensors_in(
            [state, getattr(state, "__dict__", None), *map(state.__getattribute__, _slots(state))]
        )
        tensors = [tensor for tensor in held if id(tensor) not in setup.names]
        zero_nonfinite_elements_(
            [
                tensor
                for tensor, (counts, _) in zip(tensors, count_nonfinite(tensors), strict=True)
                if total(counts)
            ]
        )


def _slots(state: object) -> list[str]:
    return [name for name in getattr(state, "__slots__", ()) if hasattr(state, name)]
