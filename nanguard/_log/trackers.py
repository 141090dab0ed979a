"""Sends text to W&B and MLflow through their own APIs, as the frameworks' log calls carry only numbers."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

_LONGEST_TAG, _LONGEST_ALERT = 5000, 4000  # that every MLflow store takes, and that W&B does


def _wandb_run() -> Any:
    return getattr(sys.modules.get("wandb"), "run", None)


class Trackers:
    """The W&B and MLflow runs that are open in this process. It imports neither, and starts no run."""

    def __init__(self) -> None:
        # A client and a run's id. They are kept, as the run may have ended when the summary is due.
        self.mlflow_run: tuple[Any, str] | None = None

    def find_mlflow_run(self) -> None:
        mlflow: Any = sys.modules.get("mlflow")
        run = mlflow.active_run() if hasattr(mlflow, "active_run") else None
        if run and not (self.mlflow_run and self.mlflow_run[1] == run.info.run_id):
            self.mlflow_run = mlflow.MlflowClient(), run.info.run_id

    def to_mlflow(self, texts: dict[str, str]) -> None:
        if self.mlflow_run:
            client, run_id = self.mlflow_run
            for key, text in texts.items():
                client.set_tag(run_id, key, text[:_LONGEST_TAG])

    def to_wandb(self, texts: dict[str, str], in_history: str | None = None) -> None:
        """Put texts into the run's summary, and the one whose key is ``in_history`` into its history too."""
        if run := _wandb_run():
            run.summary.update(texts)
            if in_history:
                run.log({in_history: texts[in_history]}, commit=False)  # W&B's own step must not move

    def update_wandb(self, key: str, make_text: Callable[[], str]) -> None:
        if run := _wandb_run():
            run.summary[key] = make_text()

    def alert(self, title: str, text: str, is_error: bool) -> None:
        if run := _wandb_run():
            run.alert(title=title, text=text[:_LONGEST_ALERT], level="ERROR" if is_error else "WARN")
