"""Checkpoints that the frameworks really wrote, from unguarded runs that go bad part of the way."""

import argparse
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from tools.checkpoints.checkpoint_command import check, check_text

NAN = float("nan")


def summary(folder):
    status, report = check(folder)
    assert [file["error"] for file in report["files"] if file["error"]] == []
    checkpoints = {Path(c["path"]).name: (c["status"], c["step"]) for c in report["checkpoints"]}
    names = {tensor["name"] for file in report["files"] for tensor in file["poisoned"]}
    return status, checkpoints, Path(report["newest_clean"]).name, names


@pytest.fixture
def fresh_accelerate():
    yield
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)


def test_lightning(tmp_path):
    import lightning.pytorch as pl

    class Model(pl.LightningModule):
        def __init__(self, options):
            super().__init__()
            self.save_hyperparameters()
            self.fc = nn.Linear(2, 1)
            self.register_buffer("mask", torch.full((3, 3), -torch.inf).triu(1))

        def training_step(self, batch):
            self.log("score", NAN)
            return self.fc(batch).sum() * (NAN if self.global_step == 2 else 1)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    saver = pl.callbacks.ModelCheckpoint(tmp_path, filename="{step}", monitor="score", save_top_k=-1)
    pl.Trainer(
        accelerator="cpu",
        max_epochs=3,
        callbacks=[saver, pl.callbacks.EarlyStopping("score", check_finite=False, patience=9)],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(Model(argparse.Namespace(root=tmp_path)), torch.utils.data.DataLoader(torch.ones(1, 2)))

    status, checkpoints, newest, names = summary(tmp_path)
    assert (status, newest) == (1, "step=2.ckpt")
    assert checkpoints == {
        "step=1.ckpt": ("clean", 1),
        "step=2.ckpt": ("clean", 2),
        "step=3.ckpt": ("poisoned", 3),
    }
    assert {"state_dict/fc.weight", "optimizer_states/0/state/0/exp_avg"} <= names
    assert not any("callbacks" in name or "mask" in name for name in names)


@pytest.mark.usefixtures("fresh_accelerate")
def test_accelerate_with_poison_in_the_optimizer_only(tmp_path):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    model = nn.Linear(2, 1)
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
    for name, size in (("first", 1.0), ("second", 1.0), ("third", 1e22)):  # Its square is Inf.
        optimizer.zero_grad()
        accelerator.backward(model(torch.full((2,), size)).sum())
        optimizer.step()
        accelerator.save_state(str(tmp_path / name))

    checkpoints = {"first": ("clean", 1), "second": ("clean", 2), "third": ("poisoned", 3)}
    assert summary(tmp_path) == (1, checkpoints, "second", {"state/0/exp_avg_sq"})


@pytest.mark.heavy
@pytest.mark.usefixtures("fresh_accelerate")
def test_transformers_trainer(tmp_path):
    from transformers import Trainer, TrainingArguments

    class Model(nn.Linear):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return {"loss": super().forward(x).sum() * (NAN if self.calls == 3 else 1)}

    arguments = TrainingArguments(
        str(tmp_path), max_steps=3, save_steps=1, use_cpu=True, report_to="none", disable_tqdm=True
    )
    Trainer(Model(2, 1), arguments, train_dataset=[{"x": torch.ones(2)}] * 8).train()

    status, checkpoints, newest, names = summary(tmp_path)
    assert (status, newest) == (1, "checkpoint-2")
    assert list(checkpoints.values()) == [("clean", 1), ("clean", 2), ("poisoned", 3)]
    assert {"weight", "state/0/exp_avg"} <= names

    # Killed at each point of the save, in the order that the Trainer writes.
    shutil.rmtree("checkpoint-3")
    record = Path("checkpoint-2/trainer_state.json")
    record.write_text(record.read_text()[:50])
    assert verdict(".") == (2, "checkpoint-1")
    for name in ("trainer_state.json", "rng_state.pth", "scheduler.pt", "optimizer.pt", "training_args.bin"):
        Path("checkpoint-2", name).unlink()
        assert verdict(".") == (2, "checkpoint-1"), name
        assert verdict("checkpoint-2") == (2, None)
    Path("checkpoint-1/trainer_state.json").unlink()
    assert verdict(*Path("checkpoint-1").iterdir()) == (2, None)


def verdict(*paths):
    status, report = check(*paths)
    return status, report["newest_clean"]


@pytest.mark.usefixtures("fresh_accelerate")
def test_accelerates_whole_folder():
    from accelerate import Accelerator

    accelerator, average = Accelerator(cpu=True), nn.Linear(2, 1)
    models = [accelerator.prepare(nn.Linear(2, 1)) for _ in range(3)]
    accelerator.prepare(torch.optim.SGD(models[0].parameters()))
    accelerator.register_for_checkpointing(average)
    for number, micro_batches in ((9, 3), (10, 1), (11, 0)):
        accelerator.step = micro_batches  # Stored as `step`, and no measure of progress.
        average.bias.data[0] = NAN if number == 11 else 0
        accelerator.save_state(f"run/checkpoint_{number}")
    assert summary("run")[2:] == ("checkpoint_10", {"bias"})

    Path("run/checkpoint_11/custom_checkpoint_0.pkl").unlink()
    assert verdict("run") == (2, "run/checkpoint_10")
    shutil.copytree("run/checkpoint_11", "alone/best")
    assert verdict("alone") == (0, "alone/best")
    Path("alone/best/random_states_0.pkl").unlink()
    assert verdict("alone") == (2, None)


@pytest.mark.filterwarnings("ignore")  # torch says that it saves from one process.
@pytest.mark.parametrize("layout", ["one file", "a file a tensor", "safetensors"])
def test_distributed_checkpoint(layout):
    import torch.distributed.checkpoint as dcp

    options = {"single_file_per_rank": layout != "a file a tensor"}
    if layout == "safetensors":
        if not hasattr(dcp.filesystem, "SerializationFormat"):
            pytest.skip("this torch has no such layout")
        options["serialization_format"] = dcp.filesystem.SerializationFormat.SAFETENSORS
    model = nn.Linear(2, 1)
    model.register_buffer("mask", torch.full((3, 3), -torch.inf).triu(1))
    optimizer = torch.optim.Adam(model.parameters())
    for step, (name, size) in enumerate((("c", 1.0), ("b", 1.0), ("a", 1e22)), 1):
        optimizer.zero_grad()
        model(torch.full((2,), size)).sum().backward()
        optimizer.step()
        state = {"model": model.state_dict(), "optim": optimizer.state_dict(), "step": 100 * step}
        dcp.save(state, storage_writer=dcp.FileSystemWriter(f"run/{name}", **options))
    checkpoints = {"c": ("clean", 100), "b": ("clean", 200), "a": ("poisoned", 300)}
    assert summary("run") == (1, checkpoints, "b", {"optim/state/0/exp_avg_sq"})

    shard = max(Path("run/b").glob("*.distcp"))
    for path in (shard, Path("run/b/.metadata")):
        whole = path.read_bytes()
        path.write_bytes(whole[:-9])
        assert verdict("run") == (2, "run/c")
        path.unlink()
        assert verdict("run") == (2, "run/c")
        path.write_bytes(whole)

    shutil.copy(shard, "run/b/__7_0.distcp")  # As a save by more ranks would have left it.
    status, report = check("run/b")
    assert (status, [item["path"] for item in report["not_read"]]) == (0, ["run/b/__7_0.distcp"])


def test_stable_baselines3():
    from stable_baselines3 import SAC
    from stable_baselines3.common.callbacks import CheckpointCallback
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    env = VecNormalize(make_vec_env("Pendulum-v1"))
    agent = SAC(
        "MlpPolicy", env, buffer_size=16, learning_starts=2, batch_size=2, policy_kwargs={"net_arch": [4]}
    )
    agent.learn(12, CheckpointCallback(4, "run", save_replay_buffer=True, save_vecnormalize=True))
    np.savez("run/evaluations.npz", results=np.ones(3))  # As EvalCallback does.
    assert verdict("run") == (0, "run/rl_model_12_steps.zip")

    env.obs_rms.mean[0] = NAN
    env.save("run/rl_model_vecnormalize_12_steps.pkl")
    agent.log_ent_coef.data[0] = NAN
    agent.save("run/final")
    status, checkpoints, newest, names = summary("run")
    assert (status, newest, checkpoints["final.zip"]) == (1, "rl_model_8_steps.zip", ("poisoned", 12))
    assert names == {"obs_rms/mean", "pytorch_variables/log_ent_coef"}

    whole = Path("run/rl_model_8_steps.zip").read_bytes()
    for size in (0, 20, *range(100, len(whole), len(whole) // 9)):
        Path("run/rl_model_8_steps.zip").write_bytes(whole[:size])
        assert verdict("run") == (2, "run/rl_model_4_steps.zip"), size

    # An exception during the save closes the archive on what has been written.
    with zipfile.ZipFile("run/rl_model_4_steps.zip") as source, zipfile.ZipFile("cut.zip", "w") as cut:
        for name in source.namelist()[:3]:
            cut.writestr(name, source.read(name))
    assert "UNREADABLE  cut.zip: half-saved" in check_text("cut.zip")[1]
