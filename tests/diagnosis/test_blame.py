"""Every record at fault is named, nothing else is blamed, and a hint says only what was checked."""

import time
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

import nanguard

from harness.launched import Launched
from harness.loop import Loop
from harness.ranks import on_ranks
from harness.tower import SEEN, Tower, guilty_line, rows, see, seen, tower


def every_index(cause):
    return sorted(index for each in (cause, *cause._more) for index in each.indices)


def accumulate(loop, *tensors, size=4):
    loop.optimizer.zero_grad()
    for batch in loop.guard.watch(DataLoader(TensorDataset(*tensors), size)):
        loop.loss(*batch).backward()
    loop.optimizer.step()
    return loop.cause


def distinct(size, **values):
    return rows(size, **values) * torch.linspace(1, 2, size)[:, None]


@pytest.mark.parametrize("value", [torch.nan, -1, 0])
def test_the_records_of_all_micro_batches_are_named(value):
    cause = accumulate(tower(), distinct(20, r5=value, r6=value, r13=value, r19=value))
    assert (cause.indices, every_index(cause), cause._is_partial) == ((5, 6), [5, 6, 13, 19], False)


def test_a_list_that_the_budget_cut_short_says_so():
    cause = accumulate(tower(), distinct(160, r1=0, r158=0))
    assert every_index(cause) == [1]
    assert "check_data" in str(cause)


def test_records_that_are_bad_in_different_fields_are_all_named():
    model = Tower()
    loop = Loop(model, loss=lambda x, y: F.mse_loss(model(x), y))
    for _ in range(2):  # by replay, and then from the batch
        cause = accumulate(loop, distinct(8, r1=torch.nan), distinct(8, r6=torch.nan), size=8)
        assert every_index(cause) == [1, 6]


def each_rank_has_bad_records():
    rank = dist.get_rank()
    loop = tower(DistributedDataParallel(Tower()))
    cause = accumulate(loop, distinct(8, **{f"r{rank}": torch.nan, f"r{rank + 5}": -1}))
    assert (every_index(cause), cause._is_partial) == ([0, 1, 5, 6], False)


def one_device_fails_twice():
    model = DistributedDataParallel(Tower())
    loop = Loop(model, loss=lambda x: (see(), model(x).mean() * (torch.nan if glitches() else 1.0))[1])

    def glitches():
        return len(SEEN) == 1 and dist.get_rank() == 1

    for is_suspect in (False, True):
        seen()
        loop.step_on(rows())
        assert (loop.cause.repeated, loop.cause.device) == (False, "cpu")
        assert ("all on rank 1" in loop.cause.hint) == ("suspect" in loop.cause.hint) == is_suspect


def a_slow_search_ends_in_time():
    model = DistributedDataParallel(Tower(), process_group=dist.new_group(timeout=timedelta(seconds=6)))

    def loss(x):
        see()
        for _ in range(100 if len(SEEN) > 1 else 0):
            time.sleep(0.1)
            x = x + 0
        return model(x).mean()

    seen()
    loop = Loop(model, loss=loss)
    loop.step_on(rows(r2=-1 if dist.get_rank() else 1))
    assert "cannot wait" in loop.cause.hint


def on_two_ranks():
    each_rank_has_bad_records()
    one_device_fails_twice()
    a_slow_search_ends_in_time()


def test_ranks_pool_their_records_and_verdicts_and_do_not_time_out():
    on_ranks(on_two_ranks)


def test_a_fault_that_comes_back_says_so_and_one_outside_the_function_is_not_the_devices():
    loop = tower()
    loop.step_on(rows(r2=-1))
    assert (loop.cause.repeated, loop.cause.device) == (True, "cpu")
    loop.optimizer.zero_grad()
    (loop.loss(rows()) * torch.nan).backward()
    loop.optimizer.step()
    assert loop.cause.repeated is None


@pytest.mark.parametrize(("value", "timestep", "indices"), [(1, 0, ()), (-1, 4, (3,))])
def test_what_the_loop_drew_is_no_records_fault(value, timestep, indices):
    model = Tower()
    loop = Loop(model, loss=lambda x, t: (model(x) / t[:, None]).mean())
    for (x,) in loop.guard.watch(DataLoader(TensorDataset(distinct(8, r3=value)), 8)):
        loop.step_on(x, torch.tensor([1, 2, 3, timestep, 5, 6, 7, 8]))
    assert loop.cause.samples == (3,)
    assert ("no loader delivered" in loop.cause.hint) == (not indices)
    assert loop.cause.indices in (indices, ())


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(3, 1)

    def loss(self, x, *, power=2):
        return self.body(x.log()).pow(power).mean()  # guilty

    def rebinding(self, x):
        x = x.log()
        return self.body(x).square().mean()


def train_by_method(name):
    model = Policy()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for value in (1, 1, 1, -1, 1, torch.nan):
        optimizer.zero_grad()
        getattr(model, name)(rows(r2=value)).backward()
        optimizer.step()


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    with Launched(tmp_path_factory.mktemp("launched")) as launched:
        yield launched


def test_a_model_that_is_entered_by_a_method_is_replayed_from_there(launch):
    made, given = (each["cause"] for each in launch(train_by_method, "loss").incidents)
    cause = launch(train_by_method, "rebinding").incidents[0]["cause"]
    assert (made["op"], made["line"], made["samples"]) == ("log", guilty_line(Policy), [2])
    assert (given["phase"], given["samples"]) == ("input", [2])
    assert (cause["phase"], cause["module"], cause["samples"]) == (None, "body", [])


def train_plainly(kind):
    model, labels = Tower(), distinct(32, r17=torch.nan, r22=torch.nan, r30=torch.nan)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    if kind == "glitch":
        labels, _ = distinct(32), seen()
        model.register_forward_hook(lambda _, __, h: (see(), h * (torch.nan if len(SEEN) == 6 else 1.0))[1])
    for number, (x, y) in enumerate(DataLoader(TensorDataset(distinct(32), labels), 4), 1):
        F.mse_loss(model(x), y).backward()
        if number % 4 == 0:
            optimizer.step()
            optimizer.zero_grad()


def test_a_launched_loop_gets_all_its_records_and_a_verdict(launch):
    (incident,) = launch(train_plainly, "labels").incidents
    assert incident["cause"]["indices"] == [17]
    assert "indices 22, 30" in launch(train_plainly, "labels").output
    (incident,) = launch(train_plainly, "glitch").incidents
    assert incident["cause"]["repeated"] is False


def test_a_delivered_nan_is_named_although_no_forward_was_seen():
    model = nn.Linear(3, 1)
    loop = Loop(model, loss=lambda x: model.forward(x).mean(), watch=False)
    for (x,) in loop.guard.watch(DataLoader(TensorDataset(distinct(16, r9=torch.nan)), 4)):
        loop.step_on(x)
    assert loop.cause.indices == (9,)
    assert "in the dataset" in loop.cause.hint


def test_an_input_of_no_dataset_gets_no_advice_on_one():
    assert "dataset" not in nanguard.explain(Tower(), rows(r1=torch.nan)).hint


def test_an_operand_that_is_ignored_is_no_cause():
    def scores(x):
        return torch.addmm(torch.empty(8, 8).fill_(torch.nan), x, x.T, beta=0)

    assert nanguard.explain(scores, rows()) is None
    assert nanguard.explain(scores, rows(r1=1e30)).op == "addmm"


def test_a_nan_from_python_names_its_line_and_no_op():
    cause = nanguard.explain(lambda x: x * torch.tensor(float("nan")), rows())
    assert (cause.op, cause.file) == (None, __file__)


def test_a_nan_that_left_torch_or_never_was_in_it_is_seen():
    model = nn.BatchNorm1d(3).eval().requires_grad_(False)
    for hides in (lambda x: x, lambda x: (-x).sqrt().nan_to_num()):
        cause = nanguard.explain(lambda x, hides=hides: model(hides(x)).numpy() * np.nan, rows())
        assert cause.op is None
        assert "numpy" in cause.hint
    model.running_var[1] = torch.nan
    for leave in (torch.Tensor.numpy, torch.Tensor.tolist, lambda h: h.sum().item()):
        assert "running_var" in str(nanguard.explain(lambda x, leave=leave: leave(model(x)), rows()))


@pytest.mark.parametrize(("size", "words"), [(6e18, "finite without"), (1e20, "fails without")])
def test_fused_attention_is_tried_with_the_plain_backend(size, words):
    mask = torch.full((4, 4), -torch.inf).triu(1)
    cause = nanguard.explain(
        lambda x: F.scaled_dot_product_attention(x, x, torch.ones_like(x), mask),
        torch.full((1, 1, 4, 16), size),
    )
    assert words in cause.hint
    assert "masked" not in cause.hint


def test_a_weight_is_named_by_one_replay_and_blames_no_row():
    table, model, calls = nn.Embedding(4, 3).requires_grad_(False), Tower(), seen()
    table.weight[3] = torch.nan
    both = nn.ModuleList([model, table])
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    loop = Loop(both, optimizer, lambda ids: (see(), model(table(ids).abs()).mean())[1])
    for _ in range(3):
        loop.step_on(torch.tensor([0, 3, 1]))
        assert (loop.cause.module, loop.cause.samples) == ("1", ())
    assert len(calls) == 3 + 1
