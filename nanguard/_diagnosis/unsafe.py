"""The ways in which a replay ends early."""

import torch


class Unsafe(BaseException):
    """Its text follows "not replayed, as". No ``except Exception`` of the user's can swallow it."""


def is_out_of_memory(error: BaseException) -> bool:
    """MPS, cuBLAS and the host's allocator raise a plain ``RuntimeError``."""
    phrases = ("out of memory", "ALLOC_FAILED", "can't allocate memory")
    is_said = isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)
    return is_said or isinstance(error, torch.OutOfMemoryError | MemoryError)
