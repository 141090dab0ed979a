"""Under ``nanguard run``, a save never replaces a good file with non-finite weights unnoticed."""

import copy
import os
import pickle
import tempfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.optim import SGD, Adam
from torch.optim.swa_utils import AveragedModel, update_bn

import nanguard

from harness.launched import Launched
from harness.unedited import batches, fit, net

WARNING = "the weights being saved to last are not finite: "


def in_a_new_folder():
    os.chdir(tempfile.mkdtemp(dir="."))


def files():
    """Return whether each file here holds only finite weights."""
    found = {}
    for path in Path().iterdir():
        is_torchs = path.read_bytes().startswith(b"PK")
        saved = torch.load(path, weights_only=False) if is_torchs else safetensors.torch.load_file(path)
        saved = saved.state_dict() if isinstance(saved, nn.Module) else saved
        tensors = saved if isinstance(saved, list) else saved.values()
        found[path.name] = all(each.isfinite().all() for each in tensors)
    return found


def state_dict(model):
    torch.save(model.state_dict(), "last")


def whole_model(model):
    torch.save(obj=model, f=Path("last"))


def renamed_half_copies(model):
    torch.save({f"net/{name}": each.bfloat16() for name, each in model.state_dict().items()}, "last")


def by_safetensors(model):
    safetensors.torch.save_model(model, "last")


def through_a_temporary_file(model):
    torch.save(model.state_dict(), "new")
    os.replace("new", "last")


def to_an_open_file(model):
    with Path("last").open("wb") as file:
        torch.save(model.state_dict(), file)


def list_of_parameters(model):
    torch.save([each.detach().clone() for each in model.parameters()], "last")


def poisoned_by_the_last_update(saver):
    in_a_new_folder()
    model = net()
    optimizer = SGD(model.parameters(), 0.01)
    fit(model, optimizer, batches())
    globals()[saver](model)
    optimizer.param_groups[0]["lr"] = float("nan")
    fit(model, optimizer, batches()[:1])
    with pytest.raises(nanguard.NonFiniteError, match=r"0\.weight"):
        globals()[saver](model)
    return files()


@pytest.mark.parametrize(
    ("saver", "beside"),
    [
        ("state_dict", {"last.nonfinite": False}),
        ("whole_model", {"last.nonfinite": False}),
        ("renamed_half_copies", {"last.nonfinite": False}),
        ("by_safetensors", {"last.nonfinite": False}),
        ("through_a_temporary_file", {"new.nonfinite": False}),
    ],
)
def test_a_poisoned_state_is_refused_and_the_good_file_stays(launched, saver, beside):
    outcome = launched(poisoned_by_the_last_update, saver)
    assert outcome.value == {"last": True, **beside}
    assert [incident["action"] for incident in outcome.incidents] == ["raised"]


def poisoned_average(saver):
    in_a_new_folder()
    model = net()
    average = copy.deepcopy(model).requires_grad_(False).eval()
    fit(model, Adam(model.parameters()), batches())
    globals()[saver](average)
    average[3].weight[0, 2] = torch.nan
    for _ in range(2):
        globals()[saver](average)
    return files()


@pytest.mark.parametrize(
    ("saver", "name"),
    [
        ("state_dict", "3.weight"),
        ("whole_model", "3.weight"),
        ("by_safetensors", "3.weight"),
        ("list_of_parameters", "4"),
    ],
)
def test_other_weights_are_named_once_and_the_good_file_is_kept(launched, saver, name):
    outcome = launched(poisoned_average, saver)
    assert outcome.value == {"last": False, "last.before-nan": True}
    (warning,) = outcome.said[1:]
    assert warning.startswith(f"{WARNING}{name}. The earlier file is kept as last.before-nan")


def swa():
    in_a_new_folder()
    model = net()
    averaged = AveragedModel(model)
    fit(model, optimizer := Adam(model.parameters()), batches())
    update_bn(batches(bad=[2]), averaged)
    torch.save(
        {"model": model.state_dict(), "swa": averaged.state_dict(), "adam": optimizer.state_dict()}, "last"
    )


def test_statistics_that_update_bn_has_poisoned_are_named(launched):
    assert launched(swa).said[1].startswith(f"{WARNING}swa.module.1.running_mean, swa.module.1.running_var. ")


def healthy(exempt=False):
    """Return the bytes of all that it saves, which is not all finite."""
    home = os.getcwd()
    in_a_new_folder()
    model = net()
    model.register_buffer("mask", torch.full((3, 3), -torch.inf).triu(1))
    model.register_buffer("lowest", torch.tensor(torch.inf))
    if exempt:
        model.register_buffer("unknown", torch.full((2,), torch.nan))
    fit(model, optimizer := Adam(model.parameters()), batches())
    other = copy.deepcopy(model)
    if exempt:
        other.unknown[0] = 1.0
    metrics = {
        "loss": torch.tensor(torch.nan),
        "best": torch.inf,
        "outputs": [torch.full((8, 4), torch.nan)] * 2,
    }
    for _ in range(2):
        content = {"model": model.state_dict(), "ema": other.state_dict(), "adam": optimizer.state_dict()}
        torch.save(content | metrics, "checkpoint")
        torch.save(
            [torch.eye(2).to_sparse(), torch.ones(2, device="meta"), torch.ones(2).to(torch.float8_e5m2)],
            "odd",
        )
        safetensors.torch.save_file(
            model.state_dict() | {"loss": metrics["loss"]}, "weights", metadata={"a": "b"}
        )
        to_an_open_file(model)
    assert pickle.loads(pickle.dumps(torch.save)) is torch.save
    written = {path.name: path.read_bytes() for path in Path().iterdir()}
    os.chdir(home)
    return written


def test_a_healthy_run_writes_the_same_bytes_and_gets_no_warning(launched):
    outcome = launched(healthy)
    assert outcome.value == healthy()
    assert outcome.said == ["guarding Adam on Sequential (plain torch)"]


@pytest.mark.heavy
def test_exempt_names_raise_no_alarm(tmp_path):
    with Launched(tmp_path, "--exempt", "unknown") as launched:
        outcome = launched(healthy, exempt=True)
    assert outcome.value == healthy(exempt=True)
    assert outcome.said == ["guarding Adam on Sequential (plain torch)"]


def diverges_slowly(saver):
    in_a_new_folder()
    torch.manual_seed(0)
    model, x = nn.Linear(4, 1), torch.randn(256, 4)
    optimizer = SGD(model.parameters(), 0.1)
    with pytest.raises(nanguard.NonFiniteError, match=r"from before them is .*before-bad-steps"):  # noqa: PT012
        for step in range(1000):
            optimizer.param_groups[0]["lr"] = 0.1 if step < 30 else 1.3
            optimizer.zero_grad()
            (model(x) - x[:, :1].square()).square().mean().backward()
            optimizer.step()
            if step % 3 == 0:
                globals()[saver](model)
    return torch.load("before-bad-steps/last")["weight"].abs().max().item()


@pytest.mark.parametrize("saver", ["state_dict", "through_a_temporary_file"])
def test_a_checkpoint_from_before_a_slow_divergence_is_kept(launched, saver):
    assert launched(diverges_slowly, saver).value < 5
