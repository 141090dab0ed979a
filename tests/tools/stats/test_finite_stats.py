import copy
import pickle
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from nanguard.stats import FiniteStats, aggregate_feature_stats

from harness.ranks import on_ranks

NAN, INF = float("nan"), float("inf")


def faulty_rows(seed, shape, rate=0.2):
    rng = np.random.default_rng(seed)
    rows = rng.normal(3, 2, shape)
    return np.where(rng.random(shape) < rate, rng.choice([NAN, INF, -INF], shape), rows)


def assert_describes(result, rows, axis=0):
    masked = np.where(np.isfinite(rows), rows, NAN)
    for key in ("min", "max", "mean", "std"):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # numpy's, for an all-NaN dimension.
            expected = getattr(np, f"nan{key}")(masked, axis=axis)
        assert result[key].dtype == torch.float64
        np.testing.assert_allclose(result[key].reshape(expected.shape), expected, rtol=1e-12, atol=1e-12)
    assert result["nonfinite"].flatten().tolist() == np.isnan(masked).sum(axis).flatten().tolist()
    assert result["count"] == len(rows)


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 2**32), st.integers(1, 40), st.integers(1, 8), st.sampled_from([0, 0.2, 0.9]))
def test_any_batching_gives_the_statistics_of_the_finite_elements(seed, size, batches, rate):
    rows = faulty_rows(seed, (size, 2, 3), rate)
    metric = FiniteStats((2, 3))
    for batch in np.array_split(rows, batches):
        metric.update(batch)
    assert_describes(metric.compute(), rows)


def test_a_large_offset_does_not_cancel_the_variance():
    metric = FiniteStats(2)
    for _ in range(50):
        metric.update(
            [[1e9 + 1, 0.1], [1e9 - 1, 0.1], [1e9 + 1, 0.1], [1e9 - 1, 0.1], [NAN, 0.1], [NAN, 0.1]]
        )
    assert metric.compute()["std"].tolist() == [1, 0]


def test_images_are_pooled_by_channel():
    images = faulty_rows(0, (5, 3, 4, 6))
    metric = FiniteStats((3, 1, 1))
    metric.update(images[:4])
    metric.update(images[4])
    assert metric.compute()["mean"].shape == (3, 1, 1)
    assert_describes(metric.compute(), images, axis=(0, 2, 3))


def test_forward_gives_the_batch_and_accumulates_and_reset_forgets():
    rows = faulty_rows(1, (12, 3))
    metric = FiniteStats(3)
    metric(rows[:5])
    assert_describes(metric(torch.tensor(rows[5:], requires_grad=True)), rows[5:])
    assert_describes(metric.compute(), rows)
    metric.reset()
    metric.update(rows[:2])
    assert_describes(metric.compute(), rows[:2])


def test_the_state_survives_copies_and_a_cast_of_the_owning_module():
    rows = faulty_rows(2, (12, 3))
    metric = FiniteStats(3)
    metric.update(rows[:5])
    torch.nn.Sequential(metric).to(torch.bfloat16)
    metric = pickle.loads(pickle.dumps(copy.deepcopy(metric)))
    metric.update(rows[5:])
    assert_describes(metric.compute(), rows)


def test_results_pool_with_stored_statistics_without_a_warning():
    metric = FiniteStats(1)
    metric.update(torch.tensor([1, 3], dtype=torch.uint8))
    stored = {"min": [5], "max": [7], "mean": [6], "std": [1], "count": [2]}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        pooled = aggregate_feature_stats([metric.compute(), stored])
    assert {key: values.tolist() for key, values in pooled.items()} == {
        "min": [1],
        "max": [7],
        "mean": [4],
        "std": [pytest.approx(5**0.5)],
        "count": [4],
    }


@pytest.mark.parametrize(
    ("shape", "batch"), [(3, (3, 4)), (1, (4, 7)), ((3, 1, 1), (2, 8, 8, 3)), ((2, 2), (2,))]
)
def test_a_batch_of_the_wrong_shape_is_refused(shape, batch):
    with pytest.raises(ValueError, match="a batch must end in the shape"):
        FiniteStats(shape).update(torch.zeros(batch))


@pytest.mark.parametrize("shape", [0, (3, -1), 2.5, None])
def test_a_bad_shape_is_refused(shape):
    with pytest.raises(ValueError, match="shape must be positive integers"):
        FiniteStats(shape)


def compute_on_a_rank(folder):
    rank, rows = dist.get_rank(), torch.load(Path(folder, "rows.pt"))
    both, lopsided = FiniteStats(3), FiniteStats(3)
    for batch in (rows[:7] if rank == 0 else rows[7:]).split(4):
        both.update(batch)
    if rank == 1:
        lopsided.update(rows)
    first = both.compute()
    both.update(rows[:0])  # Drops the cached result, so that the next compute syncs again.
    warnings.filterwarnings("ignore", message=".*was called before the ``update``")
    results = {"world": dist.get_world_size(), "results": [first, both.compute(), lopsided.compute()]}
    torch.save(results, Path(folder, f"rank{rank}.pt"))


@pytest.mark.heavy
def test_two_ranks_agree_even_when_one_saw_nothing(tmp_path):
    rows = faulty_rows(3, (20, 3))
    rows[:7, 0] = NAN  # All that rank 0 sees of this dimension.
    torch.save(torch.tensor(rows), tmp_path / "rows.pt")
    on_ranks(compute_on_a_rank, tmp_path)
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in (0, 1))
    assert first["world"] == 2
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    for result in first["results"]:
        assert_describes(result, rows)


class OnDevice(torch.Tensor):
    """A CPU tensor that says it is on another device. `WithoutFloat64` runs its operators."""

    def __new__(cls, data):
        if data.dtype == torch.float64:
            raise TypeError("this device has no float64")
        tensor = cls._make_wrapper_subclass(cls, data.shape, dtype=data.dtype, device="meta")
        tensor.held = data
        return tensor

    @classmethod
    def __torch_dispatch__(cls, *_):
        return NotImplemented


class WithoutFloat64(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        on_device = any(isinstance(leaf, OnDevice) for leaf in tree_leaves(args))
        if kwargs.get("device") is not None:
            on_device, kwargs["device"] = kwargs["device"].type == "meta", torch.device("cpu")
        result = op(*tree_map(lambda x: x.held if isinstance(x, OnDevice) else x, args), **kwargs)
        return tree_map(lambda x: OnDevice(x) if on_device and torch.is_tensor(x) else x, result)


def test_on_a_device_without_float64():
    rows, metric = faulty_rows(0, (20, 3)).astype(np.float32), FiniteStats(3)
    with WithoutFloat64():
        metric.to("meta")
        metric.update(torch.from_numpy(rows[:10]).to("meta"))
        metric(rows[10:])
        result = metric.compute()
    assert isinstance(metric.moments, OnDevice)
    assert_describes(result, rows.astype(np.float64))
