"""``nanguard.check_data`` lists every bad record, and changes nothing."""

import copy
import random

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate

import nanguard

from harness import assert_same
from harness.in_accelerate import reset
from harness.records import Net, Records, pad, pad_longest_first

BAD = (0, 5, 6, 41, 62)


def indices(causes):
    return tuple(sorted({index for cause in causes for index in cause.indices}))


def ids(causes):
    return {name for cause in causes for name in cause.ids}


def loss_of(batch, net=Net()):  # noqa: B008
    return net(batch["x"], batch["labels"])


def named(fault, **settings):
    records = Records(fault, bad=BAD, **settings)
    return [records[at] | {"id": f"r{at}"} for at in range(64)]


LOADERS = {
    "shuffled": {},
    "workers": {"num_workers": 1, "persistent_workers": True},
    "one a batch": {"batch_size": 1},
    "a last batch that is dropped": {"batch_size": 10, "drop_last": True, "shuffle": False},
    "padded": {"collate_fn": pad_longest_first},
    "padded in a worker": {"collate_fn": pad_longest_first, "num_workers": 1},
}


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize(("fault", "function"), [("input", None), ("input", loss_of), ("forward", loss_of)])
def test_every_record_is_listed_with_its_id(kind, fault, function, capsys):
    records = named(fault, ragged="padded" in kind)
    loader = DataLoader(records, **{"batch_size": 8, "shuffle": True, **LOADERS[kind]})
    (cause,) = nanguard.check_data(loader, function)
    assert (cause.indices, cause.ids) == (BAD, tuple(f"r{at}" for at in BAD))
    assert (cause.input, cause.op) == (("batch['x']", None) if fault == "input" else (None, "log"))
    assert "found 5 bad records" in capsys.readouterr().out


class Stream(IterableDataset):
    def __init__(self, records):
        self.records = records

    def __iter__(self):
        return iter(self.records)


@pytest.mark.parametrize("function", [None, loss_of])
@pytest.mark.parametrize("collate", [None, pad])
def test_a_stream(function, collate):
    causes = nanguard.check_data(DataLoader(Stream(named("input")), 6, collate_fn=collate), function)
    assert (indices(causes), ids(causes)) == (BAD, {f"r{at}" for at in BAD})


class Cursor(IterableDataset):
    def __init__(self):
        self.at, self.shift = 0, 6

    def __iter__(self):
        return self

    def __next__(self):
        self.at += 1
        if self.at > 12:
            raise StopIteration
        return torch.tensor([float(self.at)])


def test_a_stream_that_the_function_reads_too_still_moves_on():
    stream = Cursor()
    assert indices(nanguard.check_data(DataLoader(stream, 4), lambda x: (1 / (x - stream.shift)).mean())) == (
        5,
    )


def test_a_loader_that_accelerate_has_prepared():
    reset()
    loader = Accelerator(cpu=True).prepare(DataLoader(named("forward"), 8, shuffle=True))
    assert indices(nanguard.check_data(loader, loss_of)) == BAD


@pytest.mark.parametrize("collate", [nn.utils.rnn.pad_sequence, torch.cat])
def test_rows_that_are_no_records(collate):
    sequences = [torch.rand(3 + at % 5, 2) for at in range(24)]
    sequences[11][1:, 0], sequences[20][:, 1] = -1, torch.nan
    loader = DataLoader(sequences, 8, collate_fn=collate)
    assert [cause.indices for cause in nanguard.check_data(loader)] == [(20,)]
    causes = nanguard.check_data(loader, lambda batch: batch.sqrt().mean())
    assert {cause.op: cause.indices for cause in causes} == {"sqrt": (11,), None: (20,)}


def test_any_iterable_of_batches():
    assert ids(nanguard.check_data(list(DataLoader(named("input"), 8)))) == {f"r{at}" for at in BAD}
    (cause,) = nanguard.check_data(iter([torch.ones(2, 2), np.array([[1.0], [np.inf]])]))
    assert (cause.indices, cause.samples) == ((), (1,))
    assert "batch 1" in cause.hint


def test_a_nan_that_the_collate_function_crops_away_or_never_converts():
    def crop(samples):
        return torch.stack([each["x"][2:] for each in samples])

    assert indices(nanguard.check_data(DataLoader(named("input"), 8, collate_fn=crop))) == BAD
    floats = [{"y": float("nan") if at == 3 else 1.0} for at in range(9)]
    assert indices(nanguard.check_data(DataLoader(floats, 4, collate_fn=list))) == (3,)


def test_a_fault_in_backward_is_found_behind_one_in_forward():
    x = torch.rand(64, 1) + 1
    x[3:15], x[[1, 40]], x[48:] = -1, 0, -1
    weight = torch.ones((), requires_grad=True)
    causes = nanguard.check_data(DataLoader(TensorDataset(x), 16), lambda b: (weight * b[0]).sqrt().mean())
    expected = {"forward": (*range(3, 15), *range(48, 64)), "backward": (1, 40)}
    assert {cause.phase: cause.indices for cause in causes} == expected
    assert weight.grad is None


def test_padding_that_is_meant_is_left_alone():
    x = torch.rand(32, 4)
    x[:, 3] = x[9, 0] = torch.nan
    assert indices(nanguard.check_data(DataLoader(x, 8), lambda batch: batch[:, :3].mean())) == (9,)


def test_a_random_draw_and_a_broken_model_are_no_records_fault():
    loader = DataLoader(torch.rand(64, 2), 8)
    torch.manual_seed(0)
    drawn = nanguard.check_data(loader, lambda x: (x[:, 0] / torch.randint(10, (len(x),))).mean())
    model = nn.Linear(2, 1)
    nn.init.constant_(model.bias, torch.nan)
    broken = nanguard.check_data(loader, lambda x: model(x).mean())
    assert drawn[0].op == "div"
    assert "bias" in str(broken[0])
    assert indices(drawn + broken) == ()


def test_an_error_that_a_nan_leads_to_is_a_fault_and_any_other_comes_through():
    loader = DataLoader(named("input"), 8)
    causes = nanguard.check_data(loader, lambda b: torch.distributions.Normal(b["x"], 1).entropy().mean())
    assert indices(causes) == BAD
    with pytest.raises(KeyError):
        nanguard.check_data(loader, lambda batch: batch["y"])


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.BatchNorm1d(6), nn.Dropout(), nn.Linear(6, 1))
        self.calls, self.total = [], torch.zeros(())

    def forward(self, batch):
        self.calls.append(random.random() + np.random.rand())
        self.total += batch["x"].mean()  # which would spoil every later batch
        return self.body(batch.pop("x") - self.total).mean()


def test_nothing_is_changed_and_a_guard_sees_nothing():
    model, generator = Stateful(), torch.Generator()
    guard = nanguard.protect(model, torch.optim.Adam(model.parameters()))
    loader = guard.watch(DataLoader(named("input"), 8, True, generator=generator, collate_fn=pad))

    def state():
        streams = torch.get_rng_state(), generator.get_state(), torch.tensor(np.random.get_state()[2])
        return dict(enumerate(streams)) | copy.deepcopy(model.state_dict()), random.getstate()

    before = state()
    assert indices(nanguard.check_data(loader, model)) == BAD
    assert_same(state()[0], before[0])
    assert (state()[1], model.calls, model.total, guard.incidents) == (before[1], [], 0, guard.incidents[:0])
    assert loader.collate_fn is pad
    assert all(each.grad is None for each in model.parameters())


def test_misuse_is_refused():
    loader = DataLoader(Records(bad=()), 8, collate_fn=default_collate)
    assert nanguard.check_data(loader) == []
    with pytest.raises(TypeError, match="DataLoader"):
        nanguard.check_data(Records())
    with pytest.raises(TypeError, match="must return a loss"):
        nanguard.check_data(loader, lambda batch: None)
    with pytest.raises(RuntimeError, match="backward"):
        nanguard.check_data(loader, lambda batch: loss_of(batch)["loss"].backward())
