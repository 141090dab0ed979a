import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nanguard.stats import Finding, aggregate_feature_stats, aggregate_stats, check_stats

NAN, INF = float("nan"), float("inf")
STATISTICS = ("min", "max", "mean", "std")
seeded = settings(max_examples=60, deadline=None, derandomize=True, database=None)


def describe(rows):
    return {key: getattr(np, key)(rows, axis=0) for key in STATISTICS} | {"count": np.array([len(rows)])}


def simple(mean, std=1.0, count=1, **more):
    mean = np.array(mean, dtype=float)
    return {"mean": mean, "std": np.broadcast_to(std, mean.shape), "count": count} | more


def with_warnings(function, *args, **kwargs):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = function(*args, **kwargs)
    assert all(warning.category is UserWarning and warning.filename == __file__ for warning in caught)
    return result, [str(warning.message) for warning in caught]


@st.composite
def datasets(draw):
    shape = draw(st.sampled_from([(1,), (4,), (3, 1, 1), (2, 3)]))
    sizes = draw(st.lists(st.integers(1, 30), min_size=1, max_size=12))
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    offset = draw(st.sampled_from([0.0, 1e6]))
    return [offset + rng.normal(rng.normal(0, 5), rng.uniform(0.1, 3), (n, *shape)) for n in sizes], rng


@seeded
@given(datasets())
def test_pooled_statistics_equal_those_of_the_concatenated_rows(drawn):
    parts, _ = drawn
    pooled, _ = with_warnings(aggregate_feature_stats, [describe(part) for part in parts])
    expected = describe(np.concatenate(parts))
    assert pooled.keys() == expected.keys()
    for key, values in expected.items():
        assert (pooled[key].shape, pooled[key].dtype) == (values.shape, values.dtype)
        np.testing.assert_allclose(pooled[key], values, rtol=1e-8, atol=1e-12)


@seeded
@given(datasets())
def test_with_faults_each_dimension_equals_the_rows_of_the_datasets_that_are_clean_there(drawn):
    parts, rng = drawn
    stats = [describe(part) for part in parts]
    bad = rng.random((len(parts), parts[0][0].size)) < 0.3
    for one, flags in zip(stats, bad, strict=True):
        for key in STATISTICS:
            one[key].flat[np.flatnonzero(flags)] = rng.choice([NAN, INF, -INF])
    pooled, _ = with_warnings(aggregate_feature_stats, stats)
    assert pooled["count"].tolist() == [sum(map(len, parts))]
    for index in range(bad.shape[1]):
        kept = [p.reshape(len(p), -1)[:, index] for p, b in zip(parts, bad, strict=True) if not b[index]]
        for key in STATISTICS:
            expected = describe(np.concatenate(kept))[key] if kept else NAN
            np.testing.assert_allclose(pooled[key].flat[index], expected, rtol=1e-8, atol=1e-12)


@seeded
@given(datasets())
def test_faults_change_no_bit_of_a_clean_dimension_and_each_is_reported(drawn):
    parts, rng = drawn
    stats = [describe(part) | {"q01": np.quantile(part, 0.01, axis=0)} for part in parts]
    before, _ = with_warnings(aggregate_feature_stats, stats)
    clean = np.ones(parts[0][0].size, dtype=bool)
    injected = set()
    for _ in range(3):
        who, key, index = rng.integers(len(stats)), rng.choice([*STATISTICS, "q01"]), rng.integers(len(clean))
        stats[who][key].flat[index] = rng.choice([NAN, INF, -INF])
        clean[index] = False
        injected.add((f"dataset {who}", key, index))
    after, messages = with_warnings(aggregate_feature_stats, stats)
    for key in (*STATISTICS, "q01"):
        assert after[key].ravel()[clean].tobytes() == before[key].ravel()[clean].tobytes()
    found = [finding for finding in check_stats(stats) if finding.kind == "nonfinite"]
    assert {(f.dataset, f.statistic, index) for f in found for index in f.indices} == injected
    assert [m for m in messages if "left out" in m] == [f"{f}; left out of the pool" for f in found]


def test_a_warning_names_the_offender_and_nothing_innocent():
    stats = [
        {"action": simple([1, 1, 1]), "state": simple([0])},
        {"action": simple([3, NAN, -INF]), "state": simple([0])},
    ]
    pooled, messages = with_warnings(aggregate_stats, stats, names=["good", "bad"])
    assert pooled["action"]["mean"].tolist() == [2, 1, 1]
    assert messages == [
        "bad, feature 'action': mean is NaN or Inf at flat indices [1, 2] of shape (3,); left out of the pool"
    ]


def test_a_bad_std_moves_the_mean_but_adds_no_spread():
    pooled, _ = with_warnings(aggregate_feature_stats, [simple([0], std=4), simple([6], std=NAN)])
    assert (pooled["mean"].item(), pooled["std"].item()) == (3, 5)


def test_min_and_max_are_masked_each_on_its_own():
    stats = [simple([0], min=[-1], max=[1]), simple([NAN], min=[-INF], max=[9])]
    pooled, _ = with_warnings(aggregate_feature_stats, stats)
    assert (pooled["min"].item(), pooled["max"].item()) == (-1, 9)


def test_a_dimension_that_is_bad_everywhere_stays_nan_and_is_reported():
    stats = [simple([1, INF]), simple([3, NAN])]
    pooled, messages = with_warnings(aggregate_feature_stats, stats)
    np.testing.assert_equal(pooled["mean"], [2, NAN])
    lost = [finding for finding in check_stats(stats) if finding.kind == "no_finite_value"]
    assert [(f.dataset, f.statistic, f.indices) for f in lost] == [(None, "mean", (1,)), (None, "std", (1,))]
    assert [m for m in messages if "stays NaN" in m] == list(map(str, lost))


def test_weights_replace_counts_and_stay_with_their_dataset_over_the_union_of_features():
    stats = [{"a": simple([0])}, {"a": simple([4]), "b": simple([0])}, {"b": simple([8], count=5)}]
    pooled, messages = with_warnings(aggregate_stats, stats, weights=torch.tensor([3, 1, 7]))
    assert [pooled[feature]["mean"].item() for feature in "ab"] == [1, 7]
    assert [pooled[feature]["count"].item() for feature in "ab"] == [2, 6]
    assert messages == []


def test_weights_need_no_counts():
    assert aggregate_feature_stats([{"mean": [0]}, {"mean": [4]}], weights=[1, 3]) == {"mean": [3]}


def test_a_contributor_of_no_weight_cannot_supply_a_mean():
    pooled, messages = with_warnings(aggregate_feature_stats, [simple([NAN]), simple([1])], weights=[1, 0])
    assert np.isnan(pooled["mean"]).all()
    assert any("pooled mean stays NaN" in message for message in messages)


def test_quantiles_are_masked_and_are_dropped_if_one_lacks_them():
    stats = [simple([0, 0], q01=[0, NAN], q99=[1, 1]), simple([0, 0], count=3, q01=[4, 4], hist=[1])]
    pooled, messages = with_warnings(aggregate_feature_stats, stats)
    assert pooled["q01"].tolist() == [0, 4]
    assert pooled.keys() == {"mean", "std", "q01", "count"}
    assert "dataset 1: no q99, so q99 is dropped from the pool" in messages
    assert "'hist' is not a known statistic, so it is dropped from the pool" in messages


@pytest.mark.parametrize(
    ("low", "high", "level"),
    [
        ("q01", "q99", 0.01),
        ("p01", "p99", 0.01),
        ("q10", "q90", 0.1),
        ("p5", "p95", 0.05),
        ("q001", "q999", 0.001),
    ],
)
def test_a_pooled_band_holds_the_share_of_the_data_that_it_names(low, high, level):
    rng = np.random.default_rng(0)
    parts = [rng.normal(rng.normal(0, 3, 2), 1, (size, 2)) for size in (2000, 3000, 9000, 4000)]
    parts[0][0], parts[1][0] = 500, -500
    bands = [np.quantile(part, [level, 1 - level], axis=0) for part in parts]
    pooled = aggregate_feature_stats(
        [describe(part) | {low: band[0], high: band[1]} for part, band in zip(parts, bands, strict=True)]
    )
    rows = np.concatenate(parts)
    assert (rows < pooled[low]).mean(axis=0).max() <= level
    assert (rows > pooled[high]).mean(axis=0).max() <= level
    assert np.abs([pooled[low], pooled[high]]).max() < 20


def test_a_median_is_a_weighted_mean_and_no_weight_means_no_say_in_a_quantile():
    stats = [simple([0], q01=[x - 1], q50=[x], median=[x], q99=[x + 1]) for x in (0, 4, 100)]
    pooled = aggregate_feature_stats(stats, weights=[1, 3, 0])
    assert [pooled[key].item() for key in ("q01", "q50", "median", "q99")] == [-1, 3, 3, 5]


def test_odd_but_finite_values_are_findings_and_are_not_masked():
    stats = [{"a": simple([0, 0, 0], std=[0, -2, 1], min=[0, 0, 5], max=[0, 1, 4])}]
    where = {"dataset": "x", "feature": "a", "shape": (3,)}
    assert set(check_stats(stats, names=["x"])) == {
        Finding(statistic="std", kind="zero_std", indices=(0,), **where),
        Finding(statistic="std", kind="negative_std", indices=(1,), **where),
        Finding(statistic="min", kind="min_above_max", indices=(2,), **where),
    }
    pooled, messages = with_warnings(aggregate_stats, stats)
    assert (pooled["a"]["std"].tolist(), pooled["a"]["min"].tolist()) == ([0, 2, 1], [0, 0, 5])
    assert len(messages) == 3


def test_a_constant_dimension_keeps_an_exact_mean_and_zero_std():
    pooled, _ = with_warnings(aggregate_feature_stats, [simple([0.1], 0, count) for count in (3, 7, 11, 13)])
    assert (pooled["mean"].item(), pooled["std"].item()) == (0.1, 0)


def test_huge_finite_values_do_not_overflow():
    pooled = aggregate_feature_stats([simple([1.5e308]), simple([-1.5e308])], weights=[1e308, 1e308])
    assert (pooled["mean"].item(), pooled["std"].item()) == (0, pytest.approx(1.5e308))


def test_tensors_lists_and_arrays_mix_and_are_left_unchanged():
    tensor = torch.tensor([2.0, NAN], dtype=torch.bfloat16, requires_grad=True)
    array = np.array([4, INF], dtype=np.float16)
    stats = [
        {"mean": tensor, "count": torch.tensor(1)},
        {"mean": list(tensor), "count": [1]},
        {"mean": array, "count": np.int32(1)},
        {"mean": (None, 7), "count": 1.0},
    ]
    pooled, _ = with_warnings(aggregate_feature_stats, stats)
    assert pooled["mean"].tolist() == [pytest.approx(8 / 3, rel=1e-15), 7]
    assert tensor[1].isnan()
    assert array[1] == INF


def test_many_indices_are_abridged_in_the_message_only():
    (finding,) = check_stats([{"mean": np.full((3, 8, 8), NAN)}])
    assert len(finding.indices) == 192
    assert "[0-191] (192 in all) of shape (3, 8, 8)" in str(finding)


@pytest.mark.parametrize(
    ("second", "options", "message"),
    [
        (simple([1, 2, 3]), {}, r"b, feature 'f': mean has shape \(3,\), but a has shape \(2,\)"),
        (simple([1, 2], count=None), {}, "b, feature 'f': no count; .* pass weights"),
        (simple([1, 2], count=NAN), {}, "b, feature 'f': count is nan"),
        (simple([1, 2], count=-1), {}, "b, feature 'f': count is negative"),
        (simple([1, 2], count=[1, 1]), {}, "b, feature 'f': count must be one number"),
        ({"mean": [1, 2], "count": 1}, {}, "b, feature 'f': no std, though a has one"),
        ({"mean": [[1], [2, 3]]}, {}, "b, feature 'f': mean must be real numbers"),
        ({"mean": ["x", "y"]}, {}, "b, feature 'f': mean must be real numbers"),
        ({"mean": torch.ones(2) * 1j}, {}, "b, feature 'f': mean must be real numbers"),
        ([1, 2], {}, "b, feature 'f': expected a mapping"),
        (simple([1, 2]), {"weights": [1]}, "expected 2 weights, .* got 1"),
        (simple([1, 2]), {"weights": [1, -1]}, "b: its weight is -1"),
        (simple([1, 2]), {"weights": [1, INF]}, "b: its weight is inf"),
        (simple([1, 2]), {"weights": [NAN, 1]}, "a: its weight is nan"),
        (simple([1, 2]), {"weights": [0, 0]}, "feature 'f': the weight or count is zero"),
        (simple([1, 2]), {"names": ["a"]}, "expected 2 names"),
    ],
)
def test_bad_input_is_refused_with_its_cause(second, options, message):
    with pytest.raises(ValueError, match=message):
        aggregate_stats([{"f": simple([1, 2])}, {"f": second}], **{"names": ["a", "b"]} | options)


def test_no_contributors_or_a_bare_mapping_is_refused():
    with pytest.raises(ValueError, match="stats is empty"):
        aggregate_stats([])
    with pytest.raises(ValueError, match=r"pass \[stats\]"):
        check_stats({"f": simple([1])})
