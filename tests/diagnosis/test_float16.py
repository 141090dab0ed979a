"""A float16 overflow is traced to every module that needs float32, and ``keep_in_float32`` mends it."""

import copy
import dataclasses
import inspect
import pickle

import lightning.pytorch as pl
import pytest
import torch
from torch import nn

import nanguard
from lightning_nanguard import NanGuard
from nanguard._float32 import keep_modules_in_float32
from nanguard._incident import proved
from nanguard._patches import Patches
from nanguard._torch.modules import named_modules

from harness import assert_same
from harness.in_lightning import QUIET
from harness.loop import Loop
from harness.tower import see, seen

X = torch.randn(8, 4, generator=torch.Generator().manual_seed(0))
GUILTY = ("2.out", "4.out")


class Residual(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.norm, self.inner, self.out = nn.LayerNorm(8), nn.Linear(8, 8), nn.Linear(8, 8)
        self.inner.weight.data *= gain
        self.out.weight.data *= gain

    def forward(self, h):
        return h + self.out(self.inner(self.norm(h)))


def build():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(4, 8), *map(Residual, (1, 1000, 1, 2000)), nn.LayerNorm(8), nn.Linear(8, 1)
    )


def in_half(model, x=X):
    with torch.autocast("cpu", torch.float16):
        return model(x).float().square().mean()


def test_one_diagnosis_lists_every_module_and_a_repeat_takes_one_replay():
    model, calls = build(), seen()
    loop = Loop(model, loss=lambda x: (see(), in_half(model, x))[1])
    loop.step_on(X)
    calls.clear()
    loop.step_on(X + 0.1)
    assert len(calls) == 2
    for incident in loop.guard.incidents:
        cause = pickle.loads(pickle.dumps(dataclasses.replace(incident.cause, line=1)))
        assert (proved(cause).float32_modules, proved(cause).has_float16_weights) == (GUILTY, False)
        assert "nanguard.keep_in_float32(model, ['2.out', '4.out'])" in str(incident)
        assert "_proved" not in dataclasses.asdict(cause)
    reached = model[2].out(model[2].inner(model[2].norm(model[:2](X)))).abs().max().item()
    said = float(loop.cause.hint.partition("2.out reaches ")[2].partition(",")[0])
    assert said == pytest.approx(reached, rel=0.02)
    assert_same(model.state_dict(), build().state_dict())
    assert in_half(model).isnan()
    assert in_half(nanguard.keep_in_float32(model, GUILTY)).isfinite()


def test_a_model_with_float16_weights_gets_the_list_and_keeps_its_weights():
    model = build().half()
    loop = Loop(model, torch.optim.SGD(model.parameters(), 0.1), lambda x: model(x).float().square().mean())
    loop.step_on(X.half())
    assert (proved(loop.cause).float32_modules, proved(loop.cause).has_float16_weights) == (GUILTY, True)
    assert "the weights in float32" in loop.cause.hint
    assert_same(model.state_dict(), build().half().state_dict())
    with pytest.raises(ValueError, match="float16 weights"):
        nanguard.keep_in_float32(model, GUILTY)


def test_no_module_is_listed_if_float32_does_not_make_the_step_finite():
    model = build()
    loop = Loop(model, loss=lambda x: in_half(model, x).neg().sqrt())
    loop.step_on(X)
    assert loop.cause.module == "2.out"
    assert not proved(loop.cause).float32_modules
    assert "keep_in_float32" not in loop.cause.hint


@pytest.mark.parametrize(
    "again",
    [
        lambda model: model,
        lambda model: nanguard.keep_in_float32(model, "2.out"),
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: torch.compile(model, backend="aot_eager", fullgraph=True),
    ],
)
def test_the_mend_trains_and_survives_copies_and_compiling(again):
    first = nanguard.keep_in_float32(build(), ["[24].out"])
    model = again(first)
    loss = in_half(model)
    loss.backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    with torch.inference_mode():
        assert in_half(first).item() == pytest.approx(loss.item(), rel=1e-2)
    assert_same(first.state_dict(), build().state_dict())
    assert torch.equal(first(X), build()(X))
    assert inspect.signature(first[2].out.forward) == inspect.signature(build()[2].out.forward)
    with torch.autocast("cpu", torch.float16):
        assert [first[at].out(torch.ones(8)).dtype for at in (1, 2)] == [torch.float16, torch.float32]


def test_a_replica_of_data_parallel_uses_its_own_weights():
    layer = nanguard.keep_in_float32(nn.Sequential(nn.Linear(2, 2)), "0")[0]
    replica = layer._replicate_for_data_parallel()
    replica.weight, replica.bias = torch.zeros(2, 2), torch.ones(2)
    with torch.autocast("cpu", torch.float16):
        torch.testing.assert_close(replica(torch.ones(2).half()), torch.ones(2))


def test_it_can_be_undone():
    model, patches = build(), Patches()
    keep_modules_in_float32(named_modules([model]), GUILTY * 2, patches)
    assert in_half(model).isfinite()
    patches.undo()
    assert vars(model[2].out).keys() == vars(build()[2].out).keys()


def test_a_name_that_matches_nothing_changes_nothing():
    model = build()
    with pytest.raises(ValueError, match=r"no module matches '4\.ou'\. The nearest names are '4\.out'"):
        nanguard.keep_in_float32(model, ["2.out", "4.ou"])
    assert "forward" not in vars(model[2].out)


def test_a_capture_under_autocast_brings_its_nan_back():
    model = build()
    loop = Loop(model, loss=lambda x: model(x).float().mean(), capture=2)
    with torch.autocast("cpu", torch.float16):
        loss = loop.loss(X)
    loss.backward()
    loop.optimizer.step()
    loop.step_on(X.index_fill(0, torch.tensor(1), torch.nan))
    in_autocast, without = (incident.capture for incident in loop.guard.incidents)
    other = build()
    args, _ = nanguard.load_capture(in_autocast, other)
    assert other(*args).isnan().any()
    nanguard.load_capture(without, other)
    assert other(*args).isfinite().all()


class Lit(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = build()

    def training_step(self, x):
        return self.net(x).float().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def test_a_capture_knows_the_autocast_that_lightning_enters():
    guard, half = (
        NanGuard(capture=1),
        pl.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu")),
    )
    trainer = pl.Trainer(accelerator="cpu", max_epochs=1, plugins=[half], callbacks=[guard], **QUIET)
    trainer.fit(Lit(), torch.utils.data.DataLoader(X, 8))
    assert proved(guard.incidents[0].cause).float32_modules == ("net.2.out", "net.4.out")
    module = Lit()
    args, kwargs = nanguard.load_capture(guard.incidents[0].capture, module)
    assert module.training_step(*args, **kwargs).isnan()
