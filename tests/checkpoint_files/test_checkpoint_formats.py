import argparse
import os
import pickle
import random
import tracemalloc
import warnings
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from checkpoint_command import check, check_text, found

NAN, INF = float("nan"), float("inf")


def save_legacy(state, path):
    torch.save(state, path, _use_new_zipfile_serialization=False)


def save_protocol_5(state, path):
    torch.save(state, path, pickle_protocol=5)


def save_pickle(state, path):
    path.write_bytes(pickle.dumps(state, protocol=4))


def save_deflated(state, path):
    torch.save(state, path)
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in entries.items():
            archive.writestr(name, data)


PICKLERS = [torch.save, save_legacy, save_protocol_5, save_pickle, save_deflated]
SAVERS = [*PICKLERS, safetensors.torch.save_file]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.pt"


def counts(tensor):
    return int(tensor.isnan().sum()), int(tensor.isposinf().sum()), int(tensor.isneginf().sum())


@pytest.mark.parametrize("save", SAVERS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_only_the_poisoned_tensor_is_named(path, save, dtype):
    limits = torch.finfo(dtype)
    state = {
        "good.weight": torch.tensor([limits.max, limits.min, limits.tiny, -0.0], dtype=dtype),
        "bad.weight": torch.tensor([[1, NAN, INF], [INF, -NAN, -INF]], dtype=dtype),
        "ids": torch.tensor([0x7FC00000, -1], dtype=torch.int32),
        "flags": torch.tensor([True]),
        "empty": torch.empty(0, 3, dtype=dtype),
    }
    save(state, path)
    assert found(path) == {"bad.weight": (2, 2, 1)}


@pytest.mark.parametrize("save", [torch.save, save_legacy])
@pytest.mark.parametrize("name", [name for name in dir(torch) if name.startswith("float8_")])
def test_every_float8_bit_pattern_is_read_as_torch_reads_it(path, save, name):
    every = (
        torch.arange(256).to(torch.uint8).repeat_interleave(torch.arange(1, 257)).view(getattr(torch, name))
    )
    save({"weight": every}, path)
    assert found(path) == {"weight": counts(every.float())}


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_float8_in_safetensors(path, dtype):
    every = torch.arange(256).to(torch.uint8).view(dtype)
    safetensors.torch.save_file({"weight": every}, path)
    assert found(path) == {"weight": counts(every.float())}


@pytest.mark.parametrize("save", [torch.save, save_legacy])
def test_complex_sparse_nested_quantised_and_meta_tensors(path, save):
    dense = torch.tensor([[0, NAN], [2, 0]])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch calls several of these beta or deprecated.
        state = {
            "complex": torch.tensor([1, complex(0, NAN), complex(INF, 0), complex(NAN, 0)])[:3],
            "coo": dense.to_sparse(),
            "csr": dense.to_sparse_csr(),
            "nested": torch.nested.nested_tensor([dense[0], dense[1, :1]]),
            "quantised": torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.qint8),
            "bad_scale": torch.quantize_per_tensor(torch.ones(3), INF, 0, torch.qint8),
            "meta": torch.empty(3, device="meta"),
        }
        save(state, path)
    nan = (1, 0, 0)
    assert found(path) == {
        "complex": (1, 1, 0),
        "coo": nan,
        "csr": nan,
        "nested": nan,
        "bad_scale": (0, 1, 0),
    }


@pytest.mark.parametrize("save", [torch.save, save_legacy])
def test_views_count_their_own_elements_only(path, save):
    base = torch.zeros(1500, 1500)  # More than one piece.
    base[::7, 1::2] = NAN
    base[-1, -1] = INF
    views = {
        "base": base,
        "tied": base,
        "even_columns": base[:, ::2],
        "clean_row": base[1],
        "transposed": base.T[3:, 5:],
        "scalar": base[-1, -1],
        "expanded": base[0].expand(4, -1),
        "windows": base[7].unfold(0, 5, 2),
        "permuted": base.view(15, 100, 1500).permute(2, 0, 1)[::3, 1:, ::9],
    }
    save(views, path)
    assert found(path) == {name: counts(view) for name, view in views.items() if any(counts(view))}


@pytest.mark.parametrize("save", PICKLERS)
def test_numpy_arrays_are_checked(path, save):
    long = np.random.default_rng(0).normal(size=300_000)
    long[[0, 200_001, -1]] = NAN
    state = {
        "long": long,
        "swapped": np.array([1, INF], dtype=">f4"),
        "objects": np.array([None, torch.tensor(NAN)], dtype=object),
        "empty": np.zeros(0),
        "rng": np.random.RandomState(0).get_state(),
        "generator": np.random.default_rng(0),
    }
    save(state, path)
    assert sorted(found(path).values()) == [(0, 1, 0), (1, 0, 0), (3, 0, 0)]


class MakesAFolder:
    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return os.mkdir, (str(self.folder),)


@pytest.mark.parametrize("save", PICKLERS)
def test_pickled_code_is_not_run_and_the_file_is_still_checked(path, save):
    folder = path.parent / "made"
    circle = argparse.Namespace(where=path, kinds={int, print}, weight=torch.tensor([NAN]))
    circle.itself = circle
    save({"call": MakesAFolder(folder), "holder": circle, "rng": random.getstate(), "text": "é" * 9000}, path)
    assert found(path) == {"holder/weight": (1, 0, 0)}
    assert not folder.exists()


@pytest.mark.parametrize("save", [torch.save, save_legacy])
def test_a_whole_pickled_module(path, save):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    model[0].weight.data[0, 0] = NAN
    model[1].running_var[1] = INF
    save(model, path)
    assert found(path) == {"0/weight": (1, 0, 0), "1/running_var": (0, 1, 0)}


def test_torchscript(path):
    model = torch.nn.Linear(2, 2)
    model.bias.data[0] = NAN
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # TorchScript is deprecated.
        torch.jit.script(model).save(str(path))
    assert found(path) == {"bias": (1, 0, 0)}


def test_the_local_shard_of_a_dtensor(path, monkeypatch):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Shard

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if os.uname().sysname == "Darwin" else "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        sharded = DTensor.from_local(torch.tensor([1, -INF]), init_device_mesh("cpu", (1,)), [Shard(0)])
        torch.save({"fc.weight": sharded}, path)
    finally:
        torch.distributed.destroy_process_group()
    assert found(path) == {"fc.weight": (0, 0, 1)}


@pytest.mark.parametrize("save", SAVERS)
def test_a_truncated_file_is_never_clean(path, save):
    save({"weight": torch.ones(50), "ids": torch.arange(9)}, path)
    data = path.read_bytes()
    for size in [*range(16, len(data), len(data) // 12), len(data) - 1]:
        path.write_bytes(data[:size])
        status, report = check(path)
        assert status == 2
        assert "truncated" in report["files"][0]["error"]


@pytest.mark.parametrize("save", SAVERS)
def test_a_damaged_file_gets_a_verdict_and_no_traceback(path, save):
    save(dict(torch.nn.BatchNorm1d(2).state_dict()), path)
    data, rng = path.read_bytes(), random.Random(0)
    statuses = set()
    for _ in range(60):
        damaged = bytearray(data)
        damaged[rng.randrange(len(data))] = rng.randrange(256)
        path.write_bytes(damaged)
        statuses.add(check_text(path)[0])
    assert 2 in statuses


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "the file is empty"),
        (bytes(100), "not a torch or safetensors file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"PK\x05\x06" + bytes(18), "no data.pkl"),
        (None, "No such file"),
    ],
)
def test_other_files_are_unreadable_with_the_cause(path, content, cause):
    if content is not None:
        path.write_bytes(content)
    status, out = check_text(path)
    assert status == 2
    assert out.startswith(f"UNREADABLE  {path}: ")
    assert cause in out


@pytest.mark.parametrize(
    "save", [torch.save, save_legacy, safetensors.torch.save_file, lambda s, p: torch.save(s["w"].numpy(), p)]
)
def test_one_huge_tensor_is_read_in_pieces(path, save):
    huge = torch.zeros(16_000_000)
    huge[-1] = NAN
    save({"w": huge}, path)
    tracemalloc.start()
    try:
        result = found(path)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert list(result.values()) == [(1, 0, 0)]
    assert peak < path.stat().st_size / 3
