"""What the command tells the processes of its run."""

from __future__ import annotations

import json
import os
import pkgutil
import sys
from dataclasses import dataclass
from typing import Any

_VARIABLE = "NANGUARD_RUN"
_BOOT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")


@dataclass(frozen=True)
class Settings:
    flags: dict[str, Any]  # the options, with ``on_incident`` still a name
    folder: str  # where the command was given
    only_accelerate: bool

    @property
    def log_folder(self) -> str:
        return self.flags.get("log_dir") or os.path.join(self.folder, "nanguard_logs")

    def options(self) -> dict[str, Any]:
        """It imports ``on_incident``'s module, which may be in that folder."""
        if (name := self.flags.get("on_incident")) is None:
            return self.flags
        if self.folder not in sys.path:
            sys.path.append(self.folder)
        try:
            return self.flags | {"on_incident": pkgutil.resolve_name(name)}
        except (ImportError, AttributeError, ValueError) as error:
            raise ValueError(f"--on-incident: cannot import {name!r} as MODULE:FUNCTION: {error}") from error

    def environment(self) -> dict[str, str]:
        path = os.pathsep.join(filter(None, [_BOOT, os.environ.get("PYTHONPATH")]))
        ours = {_VARIABLE: json.dumps(vars(self)), "NANGUARD_RUN_PREFIX": sys.prefix, "PYTHONPATH": path}
        return os.environ | ours

    @classmethod
    def of_this_run(cls) -> Settings:
        return cls(**json.loads(os.environ[_VARIABLE]))
