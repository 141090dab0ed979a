import argparse
import array
import collections
import io
import os
import pickle
import pickletools
import random
import tracemalloc
import warnings
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch

from tools.checkpoints.checkpoint_command import check, check_text, found

from harness.marks import needs_torchscript

NAN, INF = float("nan"), float("inf")
FLOAT8 = [f"float8_{kind}" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e5m3fnu", "e8m0fnu")]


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
@pytest.mark.parametrize("name", [name for name in FLOAT8 if hasattr(torch, name)])
def test_every_float8_bit_pattern_is_read_as_torch_reads_it(path, save, name):
    every = (
        torch.arange(256).to(torch.uint8).repeat_interleave(torch.arange(1, 257)).view(getattr(torch, name))
    )
    save({"weight": every}, path)
    assert found(path) == {"weight": counts(every.float())}


def save_as_type(path, name, values):
    """Writes a tensor of a type that the installed torch need not have."""
    save_legacy({"weight": torch.tensor(values, dtype=torch.uint8).view(torch.float8_e5m2)}, path)
    path.write_bytes(path.read_bytes().replace(b"\nfloat8_e5m2\n", f"\n{name}\n".encode()))


def test_the_only_nan_of_float8_e5m3fnu(path):
    save_as_type(path, "float8_e5m3fnu", [*range(256), 255])
    assert found(path) == {"weight": (2, 0, 0)}


def test_a_type_from_a_later_torch_is_named_and_not_called_damage(path):
    save_as_type(path, "float8_e1m6", [0])
    status, out = check_text(path)
    assert status == 2
    assert "'float8_e1m6', which this version of nanguard cannot check; the file may be fine" in out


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


@needs_torchscript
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


def index_bytes(data, save):
    """Where a file says what its tensors are, and 0xFF can only be wrong."""
    if save is safetensors.torch.save_file:
        return range(8 + int.from_bytes(data[:8], "little"))
    if save in (save_legacy, save_pickle):  # No checksum covers a name here, so only the instructions.
        stream, pickles = io.BytesIO(data), 5 if save is save_legacy else 1
        return [position for _ in range(pickles) for _, _, position in pickletools.genops(stream)]
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        info = archive.getinfo("state/data.pkl")
    start = info.header_offset + 30 + sum(np.frombuffer(data, "<u2", 2, info.header_offset + 26).tolist())
    return range(start, start + info.compress_size - 1)  # The last byte of a compressed entry has spare bits.


@pytest.mark.parametrize("save", SAVERS)
def test_a_damaged_file_gets_a_verdict_and_no_traceback(path, save):
    def verdict(data, position, byte):
        path.write_bytes(data[:position] + bytes([byte]) + data[position + 1 :])
        status, report = check(path)
        (file,) = report["files"]
        assert file["status"] == ("clean", "poisoned", "unreadable")[status]
        assert (report["newest_clean"] is not None, file["error"] is not None) == (status == 0, status == 2)
        return file["status"], [(t["nan"], t["posinf"], t["neginf"]) for t in file["poisoned"]]

    rng, weight = random.Random(0), torch.tensor([1.0, 1.2345, 3.0])
    state = dict(torch.nn.BatchNorm1d(2).state_dict()) | {"weight": weight}
    save(state, path)
    data = path.read_bytes()

    # Damage to the index: unreadable, wherever it falls.
    for position in rng.sample([at for at in index_bytes(data, save) if data[at] != 0xFF], 40):
        assert verdict(data, position, 0xFF) == ("unreadable", []), position

    # Damage to a number: the verdict on the number that it has become. A compressed one cannot be aimed at.
    if save is not save_deflated:
        start = data.index(weight.numpy().tobytes())
        for offset, byte, expected in [
            (3, 0x7F, ("poisoned", [(0, 1, 0)])),
            (3, 0xFF, ("poisoned", [(0, 0, 1)])),
            (7, 0x7F, ("poisoned", [(1, 0, 0)])),
            (11, 0x7F, ("clean", [])),  # 2.6e38
            (4, 0xFF, ("clean", [])),
        ]:
            assert verdict(data, start + offset, byte) == expected, offset

    # Damage anywhere in a poisoned file never hides the poison, unless it makes the file unreadable.
    poison = torch.tensor([NAN, NAN, NAN])
    save(state | {"weight": poison}, path)
    data = path.read_bytes()
    for position in rng.sample(range(len(data)), 60):
        assert verdict(data, position, rng.randrange(256))[0] in ("poisoned", "unreadable"), position


def test_damage_to_a_safetensors_file_is_judged_as_the_library_judges_it(path):
    safetensors.torch.save_file(dict(torch.nn.BatchNorm1d(2).state_dict()), path)
    data = path.read_bytes()
    for position in range(0, len(data), 3):
        damaged = data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :]
        path.write_bytes(damaged)
        try:
            expected = int(not all(t.isfinite().all() for t in safetensors.torch.load(damaged).values()))
        except safetensors.SafetensorError:
            expected = 2
        assert check(path)[0] == expected, position


def test_a_cut_file_is_not_mistaken_for_an_archive_inside_it(path):
    inner = io.BytesIO()
    torch.save({"weight": torch.ones(3)}, inner)
    carried = torch.frombuffer(bytearray(inner.getvalue()), dtype=torch.uint8)
    torch.save({"teacher": carried, "student": torch.ones(2000)}, path)
    assert found(path) == {}
    data = path.read_bytes()
    for size in range(500, len(data), 500):
        path.write_bytes(data[:size])
        assert check(path)[0] == 2, size


def test_a_file_saved_without_checksums_is_read(path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save({"weight": torch.tensor([NAN])}, path)
    finally:
        torch.serialization.set_crc32_options(True)
    assert found(path) == {"weight": (1, 0, 0)}


class Outer:
    class Block(torch.nn.Linear):
        class Config:
            pass


@pytest.mark.parametrize("save", PICKLERS)
def test_classes_inside_classes(path, save):
    block = Outer.Block(2, 2)
    block.settings = Outer.Block.Config()
    save(block, path)
    assert found(path) == {}
    block.bias.data[0] = NAN
    save(block, path)
    assert found(path) == {"bias": (1, 0, 0)}


NUMPY_KINDS = {
    "half": lambda x: np.array([1, x], "f2"),
    "swapped": lambda x: np.array([1, x], ">f8"),
    "complex": lambda x: np.array([1, complex(0, x)]),
    "long double": lambda x: np.array([np.finfo(np.longdouble).max, x], np.longdouble),
    "fortran": lambda x: np.asfortranarray([[1, 2, 3], [4, x, 6]]),
    "objects": lambda x: np.array([None, x], object),
    "records": lambda x: np.array([("a", 1, [1, x])], [("name", "U3"), ("n", "i2"), ("at", "f4", 2)]),
    "records with objects": lambda x: np.array([(None, x)], [("name", "O"), ("at", "f4")]),
    "no axes": np.array,
}
PYTHON_KINDS = {
    "float": float,
    "list": lambda x: [0.5, x],
    "mixed rows": lambda x: [(0, 1.5), (1, x)],
    "deque": lambda x: collections.deque([x]),
    "python complex": lambda x: complex(1, x),
    "array.array": lambda x: array.array("d", [1, x]),
    "scalar": np.float32,
    "masked": lambda x: np.ma.array([1, x], mask=[True, False]),
}


@pytest.mark.parametrize("save", [torch.save, save_protocol_5])
@pytest.mark.parametrize("kind", NUMPY_KINDS | PYTHON_KINDS)
def test_a_nan_is_found_whatever_holds_it(path, save, kind):
    make = (NUMPY_KINDS | PYTHON_KINDS)[kind]
    save({"normaliser": {"centre": make(2.0)}}, path)
    assert found(path) == found(path, "notes") == {}
    save({"normaliser": {"centre": make(NAN)}}, path)
    ((name, census),) = found(path).items()
    assert name.startswith("normaliser/centre")
    assert census == (1, 0, 0)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("kind", NUMPY_KINDS)
def test_npz(tmp_path, save, kind):
    path, make = tmp_path / "state.npz", NUMPY_KINDS[kind]
    save(path, good=make(2.0), mean=make(NAN), step=7, names=np.array(["a"]), best_loss=INF)
    ((name, census),) = (found(path) | found(path, "notes")).items() - {("best_loss", (0, 1, 0))}
    assert (name[:4], census, check(path)[1]["files"][0]["step"]) == ("mean", (1, 0, 0), 7)
    path.write_bytes(path.read_bytes()[:-30])
    assert check(path)[0] == 2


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
