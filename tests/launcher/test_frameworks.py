"""``nanguard run`` gives each framework its own adapter. The oracles run in this process, with no guard."""

import sys
from importlib import import_module
from importlib.metadata import version

import pytest
import torch
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader

import nanguard

from harness import Job, assert_same, run
from harness.launched import incidents_in
from harness.unedited import batches, net, state

BAD = [0, 4]
FRAMEWORKS = {"lightning", "pytorch_lightning", "accelerate", "stable_baselines3"}
heavy = pytest.mark.heavy


def in_lightning(name="lightning.pytorch", own=None, **data):
    pl = import_module(name)

    def guards(where):
        return [import_module("lightning_nanguard").NanGuard(patience=7)] if own == where else []

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net()

        def training_step(self, batch):
            return mse_loss(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters())
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

        def configure_callbacks(self):
            return guards("module")

    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    trainer = pl.Trainer(accelerator="cpu", max_epochs=1, callbacks=guards("trainer"), **quiet)
    trainer.fit(module := Module(), DataLoader(batches(**data), batch_size=None))
    return state(module, *trainer.optimizers)


def in_fabric(scales=False, **data):
    from lightning.fabric import Fabric, plugins

    scaler = torch.amp.GradScaler("cpu", 2.0**16, enabled=scales)
    fabric = Fabric(accelerator="cpu", plugins=[plugins.MixedPrecision("16-mixed", "cpu", scaler)] * scales)
    model = net()
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters()))
    for x, y in batches(**data):
        optimizer.zero_grad()
        fabric.backward(mse_loss(model(x), y))
        fabric.clip_gradients(model, optimizer, max_norm=1.0, error_if_nonfinite=not scales)
        optimizer.step()
    return state(model, optimizer, scaler)


def in_accelerate(own=None, prepares=True, **data):
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), net()
    optimizer = torch.optim.AdamW(model.parameters())
    if own == "plugin":
        import_module("accelerate_nanguard").NanGuardPlugin(patience=7).attach(accelerator)
    model = accelerator.prepare(model)
    optimizer = accelerator.prepare(optimizer) if prepares else optimizer
    if own == "protect":
        nanguard.protect(model, optimizer, patience=7)
    for x, y in batches(**data):
        optimizer.zero_grad()
        accelerator.backward(mse_loss(model(x), y))
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return state(model, optimizer)


def with_imports(loop, **settings):
    return globals()[loop](**settings), FRAMEWORKS & sys.modules.keys()


@pytest.mark.parametrize(
    ("loop", "settings", "way", "framework"),
    [
        (in_accelerate, {}, "Accelerate", "accelerate"),
        (in_accelerate, {"own": "plugin"}, "Accelerate", "accelerate"),
        (in_lightning, {}, "Lightning", "lightning"),
        *(
            pytest.param(*each, marks=heavy)
            for each in [
                (in_accelerate, {"own": "protect"}, "Accelerate", "accelerate"),
                (in_accelerate, {"prepares": False}, "plain torch", "accelerate"),
                (in_lightning, {"name": "pytorch_lightning"}, "Lightning", "pytorch_lightning"),
                (in_lightning, {"own": "trainer"}, "Lightning", "lightning"),
                (in_lightning, {"own": "module"}, "Lightning", "lightning"),
                (in_fabric, {}, "Fabric", "lightning"),
                (in_fabric, {"scales": True}, "Fabric", "lightning"),
            ]
        ),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_a_framework_is_guarded_once_and_no_other_is_imported(launched, loop, settings, way, framework):
    outcome = launched(with_imports, loop.__name__, bad=BAD, **settings)
    trained, imported = outcome.value
    assert_same(trained, loop(left_out=BAD, **settings))
    assert [(each["step"], each["cause"]["samples"]) for each in outcome.incidents] == [(0, [3]), (4, [3])]
    (line,) = [line for line in outcome.said if not line.startswith(("skipped", "summary"))]
    assert line.startswith("guarding AdamW on ")
    assert line.endswith(f"({way})")
    if "lightning" in framework and version("torchmetrics") == "1.4.0":  # which imports it for Lightning
        imported -= {"accelerate"}
    assert imported == {framework} or "own" in settings


def in_trainer(guarded):
    return run("trainer", Job(faults={0: "input", 3: "nan"}), guarded).state


@heavy
@pytest.mark.parametrize("has_its_own", [False, True])
def test_the_trainer(launched, has_its_own):
    outcome = launched(in_trainer, has_its_own)
    assert_same(outcome.value, run("trainer", Job(left_out=(0, 3)), guarded=False))
    assert [each["step"] for each in incidents_in(launched.folder / "out")][-2:] == [0, 3]
    assert [line.split()[0] for line in outcome.said] == ["guarding", "skipped", "skipped", "summary:"]


def in_sb3(algorithm, own=False, rewards=None):
    from integrations import test_sb3

    agent = test_sb3.make(getattr(test_sb3, algorithm), test_sb3.Walk(rewards={2: -9.0, 12: float(rewards)}))
    agent.learn(8, callback=test_sb3.NanGuardCallback() if own else lambda *_: True)
    agent.learn(24, callback=[test_sb3.NanGuardCallback()] if own else None, reset_num_timesteps=False)
    agent.save("agent")
    return state(test_sb3.state(agent))


@pytest.mark.parametrize(
    ("algorithm", "own", "guarded"),
    [
        ("PPO", False, "Adam on ActorCriticPolicy"),
        pytest.param("PPO", True, "Adam on ActorCriticPolicy", marks=heavy),
        pytest.param("SAC", False, "3 x Adam on SACPolicy", marks=heavy),
    ],
)
def test_stable_baselines3(launched, algorithm, own, guarded):
    outcome = launched(in_sb3, algorithm, own, "nan")
    assert_same(outcome.value, in_sb3(algorithm, rewards=-9))
    assert [(each["step"], each["reasons"]) for each in outcome.incidents] == [(12, ["reward"])]
    assert [line for line in outcome.said if "guarding" in line] == [
        f"guarding {guarded} (stable-baselines3)"
    ]
