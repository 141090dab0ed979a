"""Picks the running statistics that each step's check reads with the gradients.

A script may hide a bad batch from the step, as by putting a constant in place of its NaN loss. The batch has
reached BatchNorm's statistics all the same, and by the next audit their good values would be gone.
"""

from __future__ import annotations

from torch import Tensor

from nanguard._core.attachment import Attachment
from nanguard._core.copies import LARGE_BYTES, Slot, is_copyable
from nanguard._core.kernels import SAFE, local, magnitudes, read
from nanguard._torch.modules import own_buffers

_LARGEST = SAFE / 1e3  # so that the magnitudes of many buffers add up to no suspicion


class WatchedBuffers:
    """The running statistics, without those that are huge or non-finite on purpose."""

    def __init__(self, attachment: Attachment) -> None:
        self._attachment = attachment
        self._slots: list[Slot] | None = None
        self._places: list[tuple[dict[str, Tensor | None], str]] = []
        self._odd: set[Slot] = set()

    def look_up_again(self) -> None:
        self._slots = None

    def current(self) -> list[Tensor]:
        """Return them as they are now. Nothing is read."""
        if self._slots is None:
            buffers = self._attachment.buffers.current().items()
            self._slots = [
                slot for slot, each in buffers if slot not in self._odd and _is_watched(slot, each)
            ]
            self._places = [(own_buffers(module), name) for module, name in self._slots]
        found = []
        for table, name in self._places:
            if name in table and (buffer := table[name]) is not None:
                found.append(buffer)
        return found

    def poisoned(self) -> list[str]:
        """Name those that this step has made non-finite, and that would fail an audit."""
        buffers = self._attachment.buffers
        watched = set(map(buffers.name, self._slots or ()))
        names = watched.intersection(buffers.non_finite_buffers()) if watched else ()
        failure = self._attachment.find_non_finite() if names else None
        return [each.name for each in failure.tensors if each.name in names] if failure else []

    def leave_out_odd_ones(self) -> None:
        """Stop watching those that would make every step suspect."""
        sizes = read(magnitudes(self.current())[0])
        if odd := {slot for slot, size in zip(self._slots or (), sizes, strict=False) if not size < _LARGEST}:
            self._odd |= odd
            self.look_up_again()


def _is_watched(slot: Slot, buffer: Tensor | None) -> bool:
    if buffer is None or not slot.name.startswith("running_") or not is_copyable(buffer):
        return False
    is_implied = slot.name == "running_mean" and "running_var" in own_buffers(slot.module)
    return buffer.is_floating_point() and 0 < local(buffer).nbytes <= LARGE_BYTES and not is_implied
