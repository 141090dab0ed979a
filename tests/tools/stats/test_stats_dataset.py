"""``nanguard stats check`` on a LeRobot dataset folder."""

import json
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nanguard._cli import main

NAN = float("nan")


@pytest.fixture
def check(capsys):
    return lambda *words: (main(["stats", "check", "set", *words]), *capsys.readouterr())


def save(name, columns, **options):
    path = Path("set", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)
    return path


def describe(frames):
    Path("set/meta").mkdir(parents=True, exist_ok=True)
    Path("set/meta/info.json").write_text(json.dumps({"total_frames": frames}))


def version_3(state, kind=None):
    """Six episodes of ten frames, three to a file, in row groups that end within an episode."""
    describe(60)
    for number in (0, 1):
        index = np.arange(30 * number, 30 * number + 30)
        columns = {
            "observation.state": pa.array([state[i] for i in index], kind),
            "action": [[0.0, 1.0]] * 30,
            "image": [{"bytes": b"png", "path": None}] * 30,
            "episode_index": index // 10,
            "frame_index": index % 10,
        }
        save(f"data/chunk-000/file-{number:03}.parquet", columns, row_group_size=4)


def bad_frames(check):
    status, out, _ = check("--json")
    (record,) = json.loads(out)["files"]
    assert (status, record["error"]) == (int(bool(record["frames"])), None)
    return [(bad["episode"], bad["runs"], bad["feature"], bad["indices"]) for bad in record["frames"]]


@pytest.mark.parametrize(
    ("frame", "kind", "index"),
    [
        (lambda x: [0, 1, x], pa.list_(pa.float32(), 3), 2),
        (lambda x: [0, 1, x], pa.large_list(pa.float64()), 2),
        (lambda x: [[0, 1], [2, x]], pa.list_(pa.list_(pa.float32())), 3),
        (lambda x: [0, 1, 2, x], pa.fixed_shape_tensor(pa.float32(), [2, 2]), 3),
        (lambda x: x, pa.float32(), 0),
    ],
)
@pytest.mark.parametrize("bad", [NAN, -np.inf, None])
def test_the_episode_frame_and_feature_are_named(check, frame, kind, index, bad):
    state = [frame(0.5)] * 60
    version_3(state, kind)
    assert check() == (0, "set: all finite (lerobot_dataset, 6 episodes, 60 frames)\n", "")
    for row in (7, 41, 42, 43, 49, 50):
        state[row] = frame(bad)
    version_3(state, kind)
    assert bad_frames(check) == [
        (0, [[7, 7]], "observation.state", [index]),
        (4, [[1, 3], [9, 9]], "observation.state", [index]),
        (5, [[0, 0]], "observation.state", [index]),
    ]
    assert (
        "  episode 4, frames 1 to 3, frame 9, feature 'observation.state': "
        f"NaN or Inf at flat indices [{index}] (data/chunk-000/file-001.parquet)\n"
    ) in check()[1]


def test_a_missing_row_and_a_field_of_a_struct(check):
    state = [{"arm": [0.0], "grip": 1.0}] * 60
    state[3], state[14] = {"arm": None, "grip": 1.0}, {"arm": [0.0], "grip": NAN}
    version_3(state)
    assert [bad[:3] for bad in bad_frames(check)] == [
        (0, [[3, 3]], "observation.state.arm"),
        (1, [[4, 4]], "observation.state.grip"),
    ]


def test_a_file_an_episode_with_no_index_columns(check):
    describe(6)
    for episode in (0, 12):
        action = np.float16([1, 2, NAN if episode else 3])
        save(f"data/chunk-000/episode_{episode:06}.parquet", {"action": action}, row_group_size=2)
    assert bad_frames(check) == [(12, [[2, 2]], "action", [0])]


def test_bad_statistics_over_sound_frames(check):
    version_3([0.5] * 60)
    Path("set/meta/stats.json").write_text(json.dumps({"action": {"mean": [0, NAN]}}))
    episodes = {
        "episode_index": [0, 1],
        "stats/action/std": [[1, 1], [1, NAN]],
        "stats/action/q01": [None, [0.0, 0.0]],
    }
    save("meta/episodes/chunk-000/file-000.parquet", episodes)
    status, out, _ = check()
    assert status == 1
    assert out.splitlines()[1:] == [
        "  set/meta/stats.json, feature 'action': mean is NaN or Inf at flat indices [1] of shape (2,)",
        "  episode 1, feature 'action': std is NaN or Inf at flat indices [1] of shape (2,)",
        "  every frame is finite, so compute the statistics again",
    ]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-20]), "file-000.parquet: truncated"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS pointer"),
        (Path.unlink, "holds 30 of the 60 frames"),
    ],
)
def test_a_lost_file_fails_and_the_rest_is_still_searched(check, damage, cause):
    version_3([0.5] * 59 + [NAN])
    damage(Path("set/data/chunk-000/file-000.parquet"))
    status, out, err = check()
    assert status == 2
    assert cause in err
    assert "episode 5, frame 9" in out


def test_a_folder_that_is_no_dataset(check):
    Path("set").mkdir()
    status, out, err = check()
    assert (status, out) == (2, "")
    assert "no meta/info.json" in err


def test_without_pyarrow_the_extra_is_named():
    version_3([0.5] * 60)
    program = (
        "import runpy, sys; sys.modules['pyarrow'] = None; runpy.run_module('nanguard', run_name='__main__')"
    )
    done = subprocess.run(
        [sys.executable, "-c", program, "stats", "check", "set"], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (2, "")
    assert 'pip install "nanguard[pyarrow]"' in done.stderr


def test_memory_and_output_are_bounded_however_many_frames_are_bad(check):
    frames, width = 200_000, 100
    values = np.zeros((frames, width), np.float32)
    values[::2, 5] = NAN
    describe(frames)
    columns = {
        "action": pa.FixedSizeListArray.from_arrays(values.ravel(), width),
        "episode_index": np.arange(frames) // 2000,
    }
    save("data/chunk-000/file-000.parquet", columns)
    default = pa.default_memory_pool()
    pa.set_memory_pool(pool := pa.proxy_memory_pool(default))
    tracemalloc.start()
    try:
        status, out, _ = check()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        pa.set_memory_pool(default)
    assert peak + pool.max_memory() < values.nbytes / 3
    assert (status, len(out.splitlines())) == (1, 52)
    assert "frame 38 and 980 more" in out


def statistics_of(frames):
    described = {name: getattr(np, name)(frames, axis=0) for name in ("min", "max", "mean", "std")}
    described |= {"q01": np.quantile(frames, 0.01, axis=0), "q99": np.quantile(frames, 0.99, axis=0)}
    return {name: values.round(4).tolist() for name, values in described.items()} | {"count": [len(frames)]}


@pytest.mark.parametrize("name", ["stats.json", "episodes_stats.jsonl"])
@pytest.mark.parametrize(
    "wrong",
    [{}, {"q01": 0.78, "q99": 0.85}, {"max": -0.5}, {"mean": 1.0}, {"std": 0.01}, {"std": 30}],
    ids=str,
)
def test_statistics_are_compared_with_the_frames(check, name, wrong):
    frames = np.stack([np.full(60, 7.0), np.linspace(-0.7, 1.5, 60), np.arange(60) == 3], axis=1)
    version_3(frames.tolist())
    stored = statistics_of(frames)
    for statistic, value in wrong.items():
        stored[statistic][1] = value
    features = {"observation.state": stored, "image": {"mean": [[[0.5]]] * 3, "count": [60]}}
    document = features if name == "stats.json" else {"episode_index": 0, "stats": features}
    Path("set/meta", name).write_text(json.dumps(document))
    status, out, _ = check("--json")
    (record,) = json.loads(out)["files"]
    assert (status, record["status"]) == ((1, "mismatch") if wrong else (0, "clean"))
    assert [(each["statistic"], each["indices"]) for each in record["mismatches"]] == [
        (s, [1]) for s in wrong
    ]
    assert not wrong or "they span -0.7 to 1.5, with mean 0.4 and std 0.646" in check()[1]
