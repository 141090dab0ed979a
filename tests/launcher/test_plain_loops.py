"""``nanguard run`` on plain loops. The oracle is the same loop in this process, which has no guard."""

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, TensorDataset

import nanguard

from harness import assert_same, unedited
from harness.events import scalars
from harness.launched import Launched
from harness.marks import needs_torchscript
from harness.unedited import batches, fit, net, state

BAD = [0, 4]
heavy = pytest.mark.heavy


def kinds(*names, marks=()):
    return [pytest.param(getattr(unedited, name), id=name, marks=marks) for name in names]


@pytest.mark.parametrize(
    "loop",
    kinds(
        "scaled",
        "two_models_one_optimizer",
        "closure",
        "no_module",
        "no_backward",
        "by_a_method",
        "two_stages",
        "by_keywords",
        "initialised_wrapper",
    )
    + kinds("plain", "new_scaler_each_epoch", "unused_scaler", "by_calling_forward", "lazy", marks=heavy)
    + kinds("checkpointed", "evaluated_and_resumed_first", "copied", "saved_whole", marks=heavy)
    + kinds("scripted", "scripted_afterwards", marks=[heavy, needs_torchscript])
    + kinds("frozen_heap", "wrapped_optimizer", "inner_loop", "scheduled", "compiled", marks=heavy),
)
def test_a_loop_equals_the_one_without_its_bad_batches(launched, loop):
    outcome = launched(loop, bad=BAD)
    assert_same(outcome.value, loop(left_out=BAD))
    assert outcome.steps == BAD
    assert outcome.said[0].startswith("guarding ")
    assert "not guarded" not in outcome.output
    assert "guard." not in outcome.output  # the script has none
    assert outcome.output.count("summary: ") == outcome.output.count(": 2 of 6 steps were bad") == 1
    if loop not in (unedited.no_module, unedited.scripted, unedited.compiled):
        assert [incident["cause"]["samples"] for incident in outcome.incidents] == [[3], [3]]


@pytest.mark.parametrize(
    ("loop", "optimizers"),
    [
        (unedited.gan_with_two_scalers, 2),
        (unedited.with_a_teacher, 1),
        pytest.param(unedited.gan, 2, marks=heavy),
        pytest.param(unedited.gan_with_one_scaler, 2, marks=heavy),
        pytest.param(unedited.only_one_is_scaled, 2, marks=heavy),
        pytest.param(unedited.one_model_two_optimizers, 2, marks=heavy),
        pytest.param(unedited.stepping_in_backward, 6, marks=heavy),
    ],
)
def test_several_models_and_optimizers(launched, loop, optimizers):
    """A forward outside an optimizer's own step is taken back only where it has spoiled a buffer."""
    outcome = launched(loop, bad=BAD)
    both = outcome.value, loop(left_out=BAD)
    assert_same(*({key: each[key] for key in each if "num_batches_tracked" not in key} for each in both))
    backwards = 1 if loop is unedited.one_model_two_optimizers else optimizers  # each has one incident
    assert outcome.steps == [step * optimizers + index for step in BAD for index in range(backwards)]
    counts = [line for line in outcome.said if line.startswith("bad steps by optimizer: ")]
    assert "".join(counts).count("): 2 of 6") == (optimizers if optimizers > 1 else 0)


def test_a_healthy_run_is_the_same_and_gets_one_line_and_no_file(launched):
    outcome = launched(unedited.scaled)
    assert_same(outcome.value, unedited.scaled())
    assert outcome.value["/2/scale"] < 2**16  # it has overflowed
    assert outcome.output == "nanguard: guarding AdamW on Sequential (plain torch)\n"
    assert not (launched.folder / "nanguard_logs").exists()


@heavy
def test_a_model_still_compiles_as_one_graph(launched):
    assert_same(launched(unedited.compiled_whole).value, unedited.compiled_whole())


@heavy
def test_the_guard_moves_to_the_wrapper_that_a_scaler_is_given(launched):
    outcome = launched(unedited.wrapped_optimizer_scaled, bad=[4])
    assert_same(outcome.value, unedited.wrapped_optimizer_scaled(left_out=[4]))
    assert outcome.steps == [4]


def with_an_infinite_offset(offsets):
    model = net()
    optimizer = torch.optim.Adam(model.parameters())
    for (x, y), offset in zip(batches(), offsets, strict=False):
        optimizer.zero_grad()
        (mse_loss(model(x), y) + offset).backward()
        optimizer.step()
    return state(model, optimizer)


def test_it_sees_the_loss_that_backward_is_given(launched):
    outcome = launched(with_an_infinite_offset, [0, 0, torch.inf])
    assert_same(outcome.value, with_an_infinite_offset([0, 0]))
    assert [incident["reasons"] for incident in outcome.incidents] == [["loss"]]


def with_its_own_guard(**data):
    model = net()
    optimizer = torch.optim.AdamW(model.parameters())
    model.eval()(torch.ones(2, 4))  # which puts the launcher's guard on
    guard = nanguard.protect(model.train(), optimizer, patience=7)
    return fit(model, optimizer, batches(**data)), [incident.step for incident in guard.incidents]


def test_a_scripts_own_guard_takes_over(launched):
    outcome = launched(with_its_own_guard, bad=BAD)
    assert_same(outcome.value[0], unedited.plain(left_out=BAD))
    assert outcome.value[1] == outcome.steps == BAD
    assert outcome.output.count("guarding") == outcome.output.count("skipped step 0") == 1


def adam_then_lbfgs(**data):
    model = net()
    optimizers = torch.optim.Adam(model.parameters()), torch.optim.LBFGS(model.parameters(), max_iter=3)
    fit(model, optimizers[0], batches(**data))
    x, y = batches()[0]

    def closure():
        model.zero_grad()
        (loss := mse_loss(model(x), y)).backward()
        return loss

    optimizers[1].step(closure)
    return state(model)


def test_lbfgs_after_adam_is_guarded_too(launched):
    outcome = launched(adam_then_lbfgs, bad=BAD)
    assert_same(outcome.value, adam_then_lbfgs(left_out=BAD))
    assert outcome.said[0] == "guarding Adam and LBFGS on Sequential (plain torch)"


@heavy
def test_a_step_that_was_taken_before_the_guard_is_not_passed_off_as_guarded(launched):
    assert "this Adam is stepped past the guard" in launched(unedited.kept_step).output


def from_a_loader():
    x = torch.randn(48, 4, generator=torch.Generator().manual_seed(0))
    x[29, 1] = torch.nan
    model = net()
    fit(model, torch.optim.Adam(model.parameters()), DataLoader(TensorDataset(x, x[:, :1]), 8, shuffle=True))


def test_the_guilty_samples_index_is_found(launched):
    assert [incident["cause"]["indices"] for incident in launched(from_a_loader).incidents] == [[29]]


def accumulating(weights, bad=()):
    model = net()
    model[1] = nn.Identity()
    model.unused = nn.Identity()
    model.unused.table = nn.Parameter(torch.full((1,), torch.nan))
    optimizer = torch.optim.Adam(model.parameters())
    for index, ((x, y), weight) in enumerate(zip(batches(bad), weights, strict=True)):
        (mse_loss(model(x), y) * weight).backward()
        if index % 2:
            optimizer.step()
            optimizer.zero_grad()
    return state(model, optimizer)


def captured():
    model = net()
    fit(model, torch.optim.Adam(model.parameters()), batches(bad=[2])[:3])
    return state(model)


@heavy
def test_the_options_are_flags(tmp_path):
    flags = "--policy drop --exempt other --exempt *.table --capture 1 --log-dir logs --patience 2"
    with Launched(tmp_path, *flags.split()) as launched:
        outcome = launched(captured)
        (path,) = (tmp_path / "logs").rglob("step-2.pt")
        (x,), _ = nanguard.load_capture(path, model := net(1))
        assert_same(state(model), outcome.value)
        assert x[3, 1].isnan()
        assert scalars("logs", "nanguard/skipped_steps")[-1][1] == 1

        outcome = launched(accumulating, [1] * 6, bad=[2])
        assert_same(outcome.value, accumulating([1, 1, 0, 1, 1, 1]))
        assert "1 batch dropped" in outcome.said[-1]
        assert "sees no loss" not in outcome.output

        assert (
            "NonFiniteError: nanguard: stopped at step 2"
            in launched(unedited.plain, bad=[1, 2], status=1).output
        )
        assert "own guard, which ignores --policy, --patience" in launched(with_its_own_guard).output


def with_a_spike(spike):
    model, data = net(), batches() * 10
    data[50:51] = [(data[50][0], data[50][1] * 1e9)] if spike else []
    return fit(model, torch.optim.Adam(model.parameters()), data)


@heavy
def test_spikes_and_rewinding_are_flags(tmp_path):
    with Launched(tmp_path, "--skip-spikes", "--rewind") as launched:
        outcome = launched(with_a_spike, True)
    assert_same(outcome.value, with_a_spike(False))
    assert [incident["reasons"] for incident in outcome.incidents] == [["spike"]]
