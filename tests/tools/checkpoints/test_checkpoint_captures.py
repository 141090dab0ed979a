"""nanguard's own captures are torch files, and are not checkpoints."""

import shutil
from pathlib import Path

import torch

import nanguard
from tools.checkpoints.checkpoint_command import check, check_text


def test_a_capture_is_never_a_checkpoint_wherever_it_is():
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    guard = nanguard.protect(model, optimizer, log_dir="run", capture=1)
    guard.watch(lambda x: model(x).sum())(torch.full((1, 2), torch.nan)).backward()
    optimizer.step()
    (capture,) = Path("run").rglob("*.pt")
    assert check("run")[0] == 2  # It holds no checkpoint yet.

    torch.save(model.state_dict(), "run/weights.pt")
    shutil.copy(capture, "run/step-900.pt")
    status, report = check("run")
    assert (status, report["newest_clean"]) == (0, "run/weights.pt")
    assert [file["path"] for file in report["files"] + report["checkpoints"]] == ["run/weights.pt"] * 2
    assert {entry["path"] for entry in report["not_read"]} == {str(capture.parent), "run/step-900.pt"}

    for paths, expected in [([capture], 2), ([capture.parent], 2), ([capture, "run/weights.pt"], 0)]:
        status, out = check_text(*paths)
        assert (status, f"{capture}: a capture of a bad step" in out) == (expected, True)
