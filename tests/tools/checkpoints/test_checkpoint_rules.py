import argparse

import pytest
import safetensors.torch
import torch
from torch import nn

from tools.checkpoints.checkpoint_command import check_text, found

NAN, INF = float("nan"), float("inf")
CAUSAL = torch.full((4, 4), -INF).triu(1)


@pytest.fixture
def saved(tmp_path):
    def save(state, saver=torch.save):
        saver(state, tmp_path / "state.pt")
        return tmp_path / "state.pt"

    return save


def stepped(optimizer_class, **options):
    model = nn.Linear(2, 2)
    optimizer = optimizer_class(model.parameters(), lr=0.1, **options)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    return optimizer


@pytest.mark.parametrize("saver", [torch.save, safetensors.torch.save_file])
@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("attn.mask", CAUSAL),
        ("attn.bias", CAUSAL),
        ("attn.any_name", CAUSAL.half()),
        ("attn.alibi", CAUSAL + torch.arange(4)),
        ("attn.future_mask", CAUSAL + torch.arange(4)),
        ("observer.min_val", torch.tensor(INF)),
        ("observer.max_val", torch.tensor(-INF)),
        ("action_high", torch.tensor([1, 2, INF])),
    ],
)
def test_inf_by_design_is_a_note_but_nan_there_is_poison(saved, saver, name, tensor):
    path = saved({name: tensor}, saver)
    assert found(path) == {}
    assert list(found(path, "notes")) == [name]
    assert list(found(saved({name: tensor * NAN}, saver))) == [name]


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("fc.weight", CAUSAL),
        ("fc.bias", torch.tensor([0, -INF])),
        ("attn.in_proj_bias", torch.tensor([0, -INF])),
        ("mask_head.weight", torch.tensor([1, INF])),
        ("mask_token", torch.tensor([1, 2, -INF])),
        ("pos_embed", torch.tensor([1, 2, -INF])),
        ("logit_scale", torch.tensor(INF)),
        ("log_std", torch.tensor([-INF, -INF])),
        ("bn.running_var", torch.tensor([1, INF])),
        ("bn.running_mean", torch.tensor([0, -INF])),
        ("loss.log_var", torch.tensor(NAN)),
        ("state.fc.weight.max_exp_avg_sq", torch.tensor([0, INF])),
    ],
)
def test_ordinary_tensors_are_poison(saved, name, tensor):
    assert list(found(saved({name: tensor}))) == [name]
    assert list(found(saved({"best_model": {name: tensor}, "epoch": 1}))) == [f"best_model/{name}"]


@pytest.mark.filterwarnings("ignore")  # torch.ao.quantization is deprecated.
def test_real_observers_that_have_seen_nothing_are_healthy(saved):
    model = nn.Sequential(torch.ao.quantization.FakeQuantize(), torch.ao.quantization.HistogramObserver())
    path = saved(model.state_dict())
    assert found(path) == {}
    assert len(found(path, "notes")) == 4


def test_a_pickled_parameter_gets_no_excuse(saved):
    model = nn.Module()
    model.mask = nn.Parameter(CAUSAL)
    model.register_buffer("other_mask", CAUSAL)
    assert list(found(saved(model))) == ["mask"]


@pytest.mark.parametrize(
    "name", ["Adadelta", "Adafactor", "Adagrad", "Adam", "Adamax", "ASGD", "NAdam", "RMSprop", "Rprop", "SGD"]
)
def test_inf_in_any_state_of_a_torch_optimizer_is_poison(saved, name):
    options = {"SGD": {"momentum": 0.9}, "Adam": {"amsgrad": True}, "RMSprop": {"centered": True}}
    state = stepped(getattr(torch.optim, name), **options.get(name, {})).state_dict()
    assert found(saved(state)) == {}
    expected = set()
    for index, tensors in state["state"].items():
        for key, tensor in tensors.items():
            tensor.fill_(INF)
            expected.add(f"state/{index}/{key}")
    assert expected
    assert found(saved(state)).keys() == expected


@pytest.mark.parametrize("wrap", [torch.tensor, float])
def test_another_optimizer_may_hold_inf_but_not_nan(saved, wrap):
    state = stepped(torch.optim.Adam).state_dict()
    state["state"][0]["ceiling"] = wrap(INF)
    state["param_groups"][0]["growth_rate"] = INF
    path = saved({"optimizer": state})
    assert found(path) == {}
    assert list(found(path, "notes")) == ["optimizer/state/0/ceiling", "optimizer/param_groups/0/growth_rate"]
    state["state"][0]["ceiling"] = wrap(NAN)
    assert list(found(saved({"optimizer": state}))) == ["optimizer/state/0/ceiling"]


def test_scores_and_settings_are_healthy(saved):
    state = {
        "model": nn.Linear(2, 2).state_dict(),
        "loss": torch.tensor(NAN, requires_grad=True),
        "best": torch.tensor(INF),
        "val_losses": torch.tensor([1, NAN]),
        "metrics": {"f1": torch.tensor(NAN)},
        "patience_reference": INF,
        "args": argparse.Namespace(clip=torch.tensor(INF)),
        "callbacks": {"Checkpoint": {"kth_value": torch.tensor(NAN), "k": {"a.ckpt": torch.tensor(INF)}}},
    }
    path = saved(state)
    assert found(path) == {}
    assert len(found(path, "notes")) == 7


def test_weights_that_a_callback_keeps_are_still_weights(saved):
    path = saved({"callbacks": {"EMA": {"shadow": [torch.tensor([1, NAN])]}}})
    assert list(found(path)) == ["callbacks/EMA/shadow/0"]


def test_the_text_is_bounded_and_shows_notes(saved):
    path = saved(
        {"mask": CAUSAL, "fine": torch.ones(1)} | {f"w{i}": torch.tensor([NAN, INF]) for i in range(12)}
    )
    status, out = check_text(path)
    assert status == 1
    assert out.splitlines() == [
        f"POISONED    {path}: 12 of 14 tensors",
        *(f"    w{i}: 1 NaN, 1 +Inf in float32 [2]" for i in range(10)),
        "    and 2 more; --json lists all",
        "    note: mask: 6 -Inf in float32 [4, 4], taken for a mask",
        "newest clean: none",
    ]


def test_plain_numbers_are_poison_in_a_normaliser_and_a_note_elsewhere(saved):
    state = {
        "model": nn.Linear(2, 2).state_dict(),
        "obs_rms": {"mean": [0.5, NAN], "var": [1.0, INF], "count": 3.0},
        "obs_normalizer": {"clip": INF, "scale": NAN},
        "mean_reward": NAN,
        "eval": {"mean": NAN},
        "best_loss": INF,
        "max_norm": INF,
    }
    assert list(found(saved(state))) == ["obs_rms/mean", "obs_rms/var", "obs_normalizer/scale"]
    assert list(found(saved(state), "notes")) == ["mean_reward", "eval/mean"]
