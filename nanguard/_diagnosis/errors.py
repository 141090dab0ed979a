"""The ways in which a replay or a whole diagnosis ends early."""

from __future__ import annotations

import torch

from nanguard._torch import report_if_missing

NOT_EXPLAINED = "some bad steps are not explained"


class ReplayAborted(BaseException):
    """Stops a replay that could harm the run, or whose result could not be trusted.

    Its text completes "not replayed, as". It is raised inside the user's code, and is a ``BaseException`` so
    that no ``except Exception`` there can swallow it.
    """


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an error means that memory ran out.

    MPS, cuBLAS and the host's allocator raise a plain ``RuntimeError``, so only its words can tell.
    """
    phrases = ("out of memory", "ALLOC_FAILED", "can't allocate memory")
    is_said = isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)
    return is_said or isinstance(error, torch.OutOfMemoryError | MemoryError)


def describe_failure(error: Exception) -> str:
    """Return the hint for a cause that is unknown because diagnosis itself raised, and warn if a name
    that this torch lacks is why.
    """
    report_if_missing(error, NOT_EXPLAINED)
    return f"diagnosis failed with {type(error).__name__}: {str(error)[:200]}"
