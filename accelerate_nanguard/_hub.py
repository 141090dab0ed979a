"""Keeps the guard's records off the Hub. They quote the user's source, and captures hold their data."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import transformers.trainer

from nanguard._adapter import Patches

_RECORDS = ["*nanguard/incidents.jsonl", "*nanguard_captures/*", "*events.out.tfevents.*.nanguard"]


def _upload_folder(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return original(
        *args, **kwargs | {"ignore_patterns": [*(kwargs.get("ignore_patterns") or ()), *_RECORDS]}
    )


def push_without_records(push: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The Trainer uploads all of ``output_dir``, and has no setting for what to leave out."""
    module, patches = transformers.trainer, Patches()
    # transformers 4 imports the function, and 5 keeps a client.
    patches.wrap(
        module if hasattr(module, "upload_folder") else module.hf_api(), "upload_folder", _upload_folder
    )
    try:
        return push(*args, **kwargs)
    finally:
        patches.undo()
