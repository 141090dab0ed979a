import gzip
import json
import os
import zipfile
from pathlib import Path

import pytest
import safetensors.torch
import torch

from tools.checkpoints.checkpoint_command import check, check_text

NAN = float("nan")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(name, value=1.0, modified=1000, **more):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    torch.save({"weight": torch.tensor([value]), **more}, name)
    os.utime(name, (modified, modified))


def verdict(*paths):
    status, report = check(*paths)
    return status, report["newest_clean"]


def test_the_stored_step_beats_the_modification_time():
    save("run/a.ckpt", global_step=900, modified=3000)
    save("run/b.pth", step=torch.tensor(1000), modified=2000)
    save("run/deeper/c.ckpt", NAN, global_step=1100)
    Path("run/notes.txt").write_text("not a checkpoint")
    assert verdict("run") == (1, "run/b.pth")
    assert check_text("run")[1].endswith("newest clean: run/b.pth (step 1000)\n")


def test_with_no_step_the_modification_time_decides():
    save("a.pt", modified=3000)
    save("b.pt", modified=2000)
    save("c.pt", modified=1000, step=5)
    assert verdict("a.pt", "b.pt") == (0, "a.pt")
    assert verdict(".") == (0, "a.pt")


def test_a_step_in_safetensors_metadata_counts():
    for name, step in (("a", "20"), ("b", "3")):
        safetensors.torch.save_file({"w": torch.ones(1)}, f"{name}.safetensors", {"step": step})
    assert verdict(".") == (0, "a.safetensors")


def test_a_file_with_no_weights_is_never_the_newest_clean():
    save("a.pt", NAN)
    torch.save({"lr": 0.1}, "settings.pt")
    assert verdict(".") == (1, None)


@pytest.mark.parametrize(
    ("folder", "parts"),
    [
        ("checkpoint-{}", ["weights.pt", "deeper/moments.pt"]),
        ("checkpoints/00{}", ["pretrained_model/w.pt", "training_state/o.pt"]),
        ("any_name_{}", ["pytorch_model.bin", "optimizer.bin"]),
    ],
)
def test_a_folder_is_clean_only_when_all_its_files_are(folder, parts):
    for number in (1, 2, 3):
        for part in parts:
            save(f"{folder.format(number)}/{part}", modified=1000 * number)
    assert verdict(".") == (0, folder.format(3))
    save(f"{folder.format(3)}/{parts[1]}", NAN)
    assert verdict(".") == (1, folder.format(2))
    assert verdict(folder.format(3)) == (1, None)
    Path(folder.format(2), parts[1]).write_bytes(b"PK")
    assert verdict(".") == (2, folder.format(1))  # Unreadable wins over poisoned.


def test_files_named_one_by_one_are_grouped_too():
    save("checkpoint-1/a.pt", NAN)
    save("checkpoint-1/b.pt")
    save("checkpoint-1/c.pt")
    assert verdict("checkpoint-1/a.pt", "checkpoint-1/b.pt") == (1, None)
    assert verdict("checkpoint-1/b.pt") == (0, "checkpoint-1/b.pt")
    assert "only the files named were checked" in check_text("checkpoint-1/b.pt", "checkpoint-1/c.pt")[1]


def test_a_final_model_is_apart_from_the_checkpoints_below_it():
    save("out/pytorch_model.bin", NAN)
    save("out/checkpoint-5/pytorch_model.bin")
    assert verdict("out") == (1, "out/checkpoint-5")


def test_a_missing_shard_makes_its_folder_unreadable():
    shards = [f"pytorch_model-0000{n}-of-00002.bin" for n in (1, 2)]
    save(f"m/{shards[0]}")
    Path("m/pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": dict(enumerate(shards))}))
    assert verdict("m") == (2, None)
    assert f"{shards[1]}: No such file" in check_text("m")[1]


@pytest.mark.filterwarnings("ignore")  # torch says that it saves from one process.
def test_distributed_checkpoint_shards_are_not_passed_over():
    import torch.distributed.checkpoint as dcp

    dcp.save({"weight": torch.tensor([NAN])}, checkpoint_id="checkpoint-1/model")
    save("checkpoint-1/other.pt")
    assert verdict(".") == (1, None)


def test_links_are_followed_once():
    save("run/checkpoint-1/a.pt")
    Path("run/a_link").symlink_to("checkpoint-1")
    Path("run/circle").symlink_to(".")
    assert [file["path"] for file in check("run")[1]["files"]] == ["run/checkpoint-1/a.pt"]


def test_a_folder_with_no_checkpoint_is_an_error():
    status, out = check_text(".")
    assert status == 2
    assert "no .ckpt, .pt, .pth, .bin or .safetensors file" in out


@pytest.mark.parametrize(
    "name",
    [
        "model_step_{}.pt",
        "model_{}.pth",
        "model{}.pt",
        "{}.pt",
        "ckpt.{}.pth",
        "checkpoint-{}.pth.tar",
        "net_{}_steps.pt",
        "iter_{}k.pt",
        "model_{}.safetensors",
        "epoch={}-val_loss=0.{}1.ckpt",
        "resnet50_seed3_epoch{}_acc_{}.pt",
        "ema_0.9999_{}.pt",
        "snapshot_{}",
        "{}/state.pt",
        "run_{}_steps/state.pt",
    ],
)
def test_the_number_in_a_name_beats_the_modification_time(name):
    for number, modified in ((9, 4000), (10, 1000), (11, 2000), (2, 3000)):
        save("run/" + name.format(number, 100 - number), NAN if number == 11 else 1.0, modified)
    assert verdict("run") == (1, "run/" + name.format(10, 90))


@pytest.mark.parametrize(
    "name", ["model_seed_{}.pt", "fold{}.pt", "loss_0.{}.pt", "resnet{}.pt", "{}-01-2025.pt"]
)
def test_a_number_that_does_not_count_progress_leaves_it_to_the_time(name):
    save(name.format(18), modified=2000)
    save(name.format(30), modified=1000)
    assert verdict(".") == (0, name.format(18))


@pytest.mark.parametrize(
    ("newer", "older"),
    [
        (("step_1.pt", {"step": 900}), ("step_2.pt", {"step": 100})),
        (("step_500.pt", {}), ("last.pt", {"step": 400})),
        (("checkpoint.pth.tar", {"epoch": 7}), ("model_best.pth.tar", {"epoch": 5})),
        (("epoch_2_step_100.pt", {}), ("epoch_1_step_900.pt", {})),
        (("a.pth", {"meta": {"iter": 20}}), ("b.pth", {"meta": {"iter": 3}})),
        # A run that was resumed with a new optimizer.
        (
            ("step_300.pt", {"optimizer": {"state": {0: {"step": 100}}, "param_groups": []}}),
            ("step_200.pt", {"optimizer": {"state": {0: {"step": 200}}, "param_groups": []}}),
        ),
    ],
)
def test_which_is_newer(newer, older):
    save(newer[0], modified=1000, **newer[1])
    save(older[0], modified=2000, **older[1])
    assert verdict(".") == (0, newer[0])


@pytest.mark.parametrize(
    ("names", "stored"),
    [
        (["model_100.pt", "model_200.pt"], False),
        (["model_1.pt", "model_2.pt"], False),
        (["best.pt", "last.pt"], False),
        (["a.pt", "b.pt"], True),
        (["checkpoint-1/model.safetensors", "checkpoint-2/model.safetensors"], False),
    ],
)
def test_a_folder_named_for_a_job_is_not_one_checkpoint(names, stored):
    for step, (name, value) in enumerate(zip(names, (1.0, NAN), strict=True)):
        save(f"checkpoints/48213/{name}", value, **({"step": step} if stored else {}))
    expected = (1, f"checkpoints/48213/{names[0].partition('/')[0]}")
    assert verdict(".") == verdict("checkpoints/48213") == expected


@pytest.mark.parametrize(
    "names",
    [
        ["checkpoints/500/model_0.pt", "checkpoints/500/model_1.pt"],
        ["checkpoints/500/actor_500.pt", "checkpoints/500/critic_500.pt"],
        ["last/pretrained_model/model.safetensors", "last/training_state/optimizer.pt"],
        ["best/unet/weights.pt", "best/random_states_0.pkl"],
    ],
)
def test_parts_are_not_mistaken_for_checkpoints(names):
    save(names[0])
    save(names[1], NAN)
    assert verdict(".") == (1, None)


def test_a_runs_checkpoints_are_apart_from_its_final_model():
    save("run/pytorch_model.bin", NAN)
    save("run/model_100.pt")
    save("run/model_200.pt")
    assert verdict("run") == (1, "run/model_200.pt")


def test_a_model_and_the_optimizer_saved_beside_it_are_one_checkpoint():
    def save_optimizer(step, value):
        state = {"state": {0: {"exp_avg": torch.tensor([value])}}, "param_groups": []}
        torch.save(state, f"optimizer_{step:04}.pt")

    for step in (100, 200, 300):
        save(f"model_{step:04}.pt")
        save_optimizer(step, NAN if step == 300 else 1.0)
    assert verdict(".") == (1, "model_0200.pt")
    Path("optimizer_0300.pt").unlink()
    assert verdict(".") == (2, "model_0200.pt")
    assert "optimizer_0300.pt: half-saved" in check_text(".")[1]
    Path("model_0300.pt").unlink()
    save_optimizer(300, 1.0)
    assert verdict(".") == (0, "model_0200.pt")


def test_a_checkpoint_is_found_under_any_name_and_what_is_not_read_is_named():
    for name in ("latest", "model.pt.1", "weights.dat", "state.pkl", "model.tar"):
        save(f"run/{name}", NAN)
    save("run/.staging/model.pt")
    Path("run/model.pt.gz").write_bytes(gzip.compress(Path("run/latest").read_bytes()))
    with zipfile.ZipFile("run/code.zip", "w") as archive:
        archive.writestr("train.py", "pass")
    Path("run/log.txt").write_text("loss nan")
    os.mkfifo("run/pipe")
    status, report = check("run")
    assert (status, [file["status"] for file in report["files"]]) == (1, ["poisoned"] * 5)
    assert [item["path"] for item in report["not_read"]] == [
        "run/code.zip",
        "run/model.pt.gz",
        "run/.staging",
    ]
    assert "not read    run/model.pt.gz: " in check_text("run")[1]


def test_shards_are_missed_even_before_their_index_is_written():
    save("m/model-00001-of-00002.bin")
    assert verdict("m") == (2, None)
    save("m/model-00002-of-00002.bin")
    assert verdict("m") == (0, "m")
    Path("m/model.bin.index.json").write_text('{"weight_map": {"a')
    assert verdict("m") == (2, None)


@pytest.mark.parametrize(
    "lost",
    [["optimizer.pt"], ["rank_1/state.pt"], ["optimizer.pt", "rank_0/state.pt", "rank_1/state.pt", "w.pt"]],
)
@pytest.mark.parametrize("step", [200, 300])
def test_a_folder_that_lacks_what_its_neighbours_have_is_half_saved(step, lost):
    for each in (100, 200, 300):
        for part in ("w.pt", "optimizer.pt", "rank_0/state.pt", "rank_1/state.pt"):
            save(f"run/step_{each}/{part}")
    for part in lost:
        Path(f"run/step_{step}/{part}").unlink()
    assert verdict("run") == (2, f"run/step_{500 - step}")
    assert f"run/step_{step}: half-saved: it lacks {lost[0]}" in check_text(f"run/step_{step}")[1]


@pytest.mark.parametrize(
    "parts",
    [
        [["w.pt"], ["w.pt"], ["w.pt", "optimizer.pt"]],  # Old optimizers were deleted to save space.
        [["w.pt", "optimizer.pt"], ["w.pt"], ["w.pt"]],  # The run no longer saves one.
        [["w.pt"], ["w.pt", "ema_model.pt"], ["w.pt"]],  # Somebody exported a model.
        [["w.pt", "predictions.pt"], ["w.pt"]],
        [["pytorch_model.bin"], ["pytorch_model.bin"], ["model.safetensors"]],
    ],
)
def test_folders_that_differ_on_purpose_are_whole(parts):
    for step, names in enumerate(parts, 1):
        for name in names:
            save(f"step_{step}/{name}")
    assert verdict(".") == (0, f"step_{len(parts)}")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_the_newest_clean_is_from_before_the_run_diverged(dtype):
    def run(weights):
        for step, value in enumerate(weights):
            state = {"fc.weight": torch.tensor([-value], dtype=dtype), "bn.running_var": torch.tensor([1e20])}
            torch.save({"model": state, "step": step}, f"{step}.pt")
        return check(".")[1]["newest_clean"]

    assert run([1, 2, 300, 1e5]) == "3.pt"
    assert run([1, 2, 300, 1e5, 3e18]) == "1.pt"
    assert run([1, 50, 51, 1e5, 3e18]) == "2.pt"
    assert "DIVERGED    4.pt (step 4): finite, but with a weight of 3e+18" in check_text(".")[1]
