import json
import os
from pathlib import Path

import pytest
import safetensors.torch
import torch
from checkpoint_command import check, check_text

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
    assert verdict(".") == (2, None)


def test_links_are_followed_once():
    save("run/checkpoint-1/a.pt")
    Path("run/a_link").symlink_to("checkpoint-1")
    Path("run/circle").symlink_to(".")
    assert [file["path"] for file in check("run")[1]["files"]] == ["run/checkpoint-1/a.pt"]


def test_a_folder_with_no_checkpoint_is_an_error():
    status, out = check_text(".")
    assert status == 2
    assert "no .ckpt, .pt, .pth, .bin or .safetensors file" in out
