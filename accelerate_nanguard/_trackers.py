"""An incident's message for W&B and MLflow. The frameworks' own log calls carry only numbers to them."""

from __future__ import annotations

import sys
from collections.abc import Collection

KEY = "nanguard/incident"
_LONGEST_TAG = 5000  # that every MLflow store takes


def tell_trackers(names: Collection[str], text: str) -> None:
    """To the open run of each that the training reports to. No run is started here."""
    if "wandb" in names and (run := sys.modules["wandb"].run):
        run.summary[KEY] = text
        run.log({KEY: text}, commit=False)  # W&B's own step must not move
    if "mlflow" in names and (mlflow := sys.modules["mlflow"]).active_run():
        mlflow.set_tag(KEY, text[:_LONGEST_TAG])
