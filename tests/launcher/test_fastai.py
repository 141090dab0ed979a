"""``nanguard run`` guards the optimizers of fastai, which are not torch's."""

import importlib.util
import subprocess
import sys

import pytest
import torch
from torch.nn.functional import mse_loss

from harness import assert_same
from harness.marks import needs_torchscript
from harness.ranks import environment
from harness.unedited import batches, net, state

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.skipif(not importlib.util.find_spec("fastai"), reason="needs fastai"),
    needs_torchscript,  # without which fastai 2.8 cannot be imported
]
BAD = [0, 4]


def learn(optimizer="Adam", scales=False, **data):
    """Importing fastai changes ``torch.Tensor``, so this never runs in the tests' own process."""
    from fastai import basics
    from fastai.callback.fp16 import MixedPrecision
    from fastai.callback.training import GradientClip

    class OnTheCpu(MixedPrecision):
        def before_fit(self):
            super().before_fit()
            self.learn.scaler = torch.amp.GradScaler("cpu", 4.0)

    def wrapped(parameters, lr):
        return basics.OptimWrapper(parameters, torch.optim.AdamW, lr=lr)

    def lookahead(parameters, lr):
        return basics.Lookahead(basics.RAdam(parameters, lr), k=100)

    loaders = (basics.DataLoader(each, bs=None) for each in (batches(**data), batches()))
    learner = basics.Learner(
        basics.DataLoaders(*loaders, device="cpu"),
        net(),
        loss_func=mse_loss,
        opt_func={"Adam": basics.Adam, "wrapped": wrapped, "lookahead": lookahead}[optimizer],
        cbs=[GradientClip(1.0), *[OnTheCpu()] * scales],
    )
    with learner.no_logging():
        learner.fit(1, 0.01)
        learner.save("model")
        learner.load("model", weights_only=False)
        learner.fit(1, 0.01)
    return state(learner.model)


@pytest.mark.parametrize(
    ("settings", "guarded"),
    [
        ({}, "Optimizer on Sequential (fastai)"),
        ({"optimizer": "wrapped"}, "AdamW on Sequential (plain torch)"),
        ({"optimizer": "lookahead"}, "Optimizer on Sequential (fastai)"),
        ({"scales": True}, "Optimizer on Sequential (fastai)"),
    ],
    ids=str,
)
def test_a_fit_equals_the_one_without_its_bad_batches(launched, settings, guarded):
    outcome, healthy = launched(learn, bad=BAD, **settings), launched(learn, left_out=BAD, **settings)
    assert_same(outcome.value, healthy.value)
    assert outcome.steps == [0, 4, 6, 10]
    assert [incident["cause"]["samples"] for incident in outcome.incidents] == [[3]] * 4
    assert healthy.said == [f"guarding {guarded}"]


def test_a_healthy_fit_is_the_one_that_python_gives(launched):
    script = "import torch, launcher.test_fastai as test; torch.save(test.learn(), 'unguarded.pt')"
    subprocess.run([sys.executable, "-c", script], env=environment(), check=True)
    assert_same(launched(learn).value, torch.load("unguarded.pt"))
