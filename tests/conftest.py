import gc
import logging
import os

import pytest
import torch

from nanguard._log.log import finish_all

pytest.register_assert_rewrite("harness")
os.environ.setdefault("ACCELERATE_USE_CPU", "false" if torch.cuda.is_available() else "true")
# Here and in every child: on a busy machine, threads that wait for each other take minutes.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
# No test may reach a server.
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", MLFLOW_DISABLE_TELEMETRY="true")
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")


def pytest_collection_finish():
    """Hide the frameworks' million objects from the collector.

    Otherwise each ``gc.collect()``, and each of the guard's searches for schedulers, walks through them all.
    """
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.distributions.Distribution.set_default_validate_args(True)  # which torch.compile turns off for good
    yield
    finish_all()  # as the end of a process would
    os.environ.pop("ACCELERATE_MIXED_PRECISION", None)  # which transformers 4 leaves behind


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    return request.param


@pytest.fixture(params=["torch", "lightning", "accelerate"])
def way(request):
    return request.param


@pytest.fixture
def said(caplog):
    """What nanguard has printed so far."""
    caplog.set_level(logging.WARNING, "nanguard")
    return lambda: [record.getMessage() for record in caplog.records if record.name == "nanguard"]
