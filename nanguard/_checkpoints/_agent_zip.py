"""Opens what stable-baselines3 saves: a zip of ``torch.save`` files, and a JSON file of attributes."""

from __future__ import annotations

import base64
import json
from typing import Any

from nanguard._checkpoints._archive import Archive
from nanguard._checkpoints._tensors import Region
from nanguard._checkpoints._torch_file import load_pickles, load_zip

FIRST_ENTRIES = ("data", "pytorch_variables.pth", "policy.pth")
_AFTER_THE_WEIGHTS = "_stable_baselines3_version"


def load_agent(archive: Archive) -> dict[str, Any]:
    # An exception during the save, such as Ctrl-C, still closes the archive properly.
    if _AFTER_THE_WEIGHTS not in archive.names:
        raise ValueError(f"half-saved: it has no {_AFTER_THE_WEIGHTS}, which stable-baselines3 writes last")
    root: dict[str, Any] = {}
    if "data" in archive.names:
        data = archive.verified("data")
        attributes = json.loads(data.read(0, data.size))
        root["num_timesteps"] = attributes.get("num_timesteps")
        # Under a key that the rules know for settings. A space's bounds are infinite by design.
        root["config"] = {
            key: _decoded(item) for key, item in attributes.items() if not key.endswith("_space")
        }
    for name in archive.names:
        if name.endswith(".pth"):
            file = archive.entry(name)
            is_zip = file.read(0, 2) == b"PK"
            root[name.removesuffix(".pth")] = load_zip(Archive(file)) if is_zip else load_pickles(file)
    return root


def _decoded(attribute: Any) -> Any:
    if isinstance(attribute, dict) and ":serialized:" in attribute:
        return load_pickles(Region.of(base64.b64decode(attribute[":serialized:"])))
    return attribute
