"""Makes one base class for both of Lightning's names, as each Trainer takes only its own name's callbacks."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING


def _installed() -> list[type]:
    found, failure = [], None
    for name in ("lightning.pytorch", "pytorch_lightning"):
        try:
            found.append(import_module(name).Callback)
        except ImportError as error:
            failure = failure or error
    if not found:
        raise ImportError(
            'lightning_nanguard needs Lightning: pip install "nanguard[lightning]"'
        ) from failure
    return found


if TYPE_CHECKING:
    from lightning.pytorch import Callback as Callback
else:

    class Callback(*_installed()):
        """A callback of ``lightning.pytorch`` and of ``pytorch_lightning``, whichever are installed."""
