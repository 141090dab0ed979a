"""What real distributed scripts do. Each case is a function that every rank runs."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

from lightning_nanguard import NanGuard
from nanguard import NonFiniteError

from harness import Job, Net, Poisonable, assert_same, batch_for, run
from harness.in_lightning import Module, make_trainer
from harness.loop import Loop
from harness.ranks import on_ranks
from harness.tower import see, seen


def mine(index, fault=None, on=1):
    rank = dist.get_rank()
    return batch_for(index, fault if rank == on else None, rank)


def assert_skips(loop, fault):
    loop.step_on(mine(0))
    weights = {name: p.detach().clone() for name, p in loop.model.named_parameters()}
    loop.step_on(mine(1, fault))
    assert_same(dict(loop.model.named_parameters()), weights)
    loop.step_on(mine(2))
    (incident,) = loop.guard.incidents
    assert incident.ranks == (1,)
    loop.guard.audit()
    return incident


def a_hidden_wrapper_is_found_and_bypassed_in_the_replay():
    model, calls = Net(), seen()
    loop = Loop(model, loss=lambda batch: (see(), hidden(batch))[1])
    hidden = DistributedDataParallel(model, gradient_as_bucket_view=True)
    assert assert_skips(loop, "nan").cause.samples == (3,)
    assert (len(calls) > 3) == (dist.get_rank() == 1)


def a_collective_in_forward_never_leaves_the_replay():
    class RunningMean(Net):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(2))

        def forward(self, batch):
            mean = batch["y"].mean(0)
            dist.all_reduce(mean)
            self.mean = self.mean + mean
            return super().forward(batch) + self.mean.sum()

    loop = Loop(DistributedDataParallel(RunningMean()))
    assert "the step runs a collective" in assert_skips(loop, "nan").cause.hint
    loop.step_on(mine(3, "nan"))
    assert (loop.cause.phase, loop.cause.op) == ("backward", "Plant")


def a_parameter_unused_on_one_rank():
    class Sometimes(Net):
        def __init__(self):
            super().__init__()
            self.extra = nn.Parameter(torch.ones(1))

        def forward(self, batch):
            return super().forward(batch) * (self.extra[0] if dist.get_rank() else 1)

    assert_skips(Loop(DistributedDataParallel(Sometimes(), find_unused_parameters=True)), "input")


def gradients_that_the_loop_reduces_by_hand():
    loop = Loop()
    for index, fault in enumerate((None, "nan")):
        loop.optimizer.zero_grad()
        loop.loss(mine(index, fault)).backward()
        for parameter in loop.model.parameters():
            dist.all_reduce(parameter.grad)
        loop.optimizer.step()
        assert loop.guard.step_was_skipped == bool(fault)


def the_origin_is_known_without_no_sync_and_with_unequal_windows():
    loop = Loop(DistributedDataParallel(Net(norm=False)), diagnose=False)
    for fault in ("nan", None):
        loop.loss(mine(0, fault)).backward()
    loop.optimizer.step()
    with loop.model.no_sync():
        for _ in range(1 + dist.get_rank()):
            loop.loss(mine(1, "nan")).backward()
    loop.loss(mine(2)).backward()
    loop.optimizer.step()
    assert [incident.ranks for incident in loop.guard.incidents] == [(1,), (1,)]


def zero_mends_in_turn_under_no_sync():
    loop = Loop(DistributedDataParallel(Net()), policy="zero")
    with loop.model.no_sync():
        loop.loss(mine(0, "nan")).backward()
    loop.loss(mine(1)).backward()
    assert loop.model.module.shift.grad.all()
    loop.optimizer.step()
    assert [(each.action, each.ranks, list(each.parameters)) for each in loop.guard.incidents] == [
        ("zeroed", (1,), ["shift"])
    ]


def each_model_agrees_on_its_own_group():
    groups = [dist.new_group([rank]) for rank in range(2)]
    own = groups[dist.get_rank()]
    for loop in (Loop(DistributedDataParallel(Net(), process_group=own)), Loop(process_group=own)):
        for index in range(1 + dist.get_rank()):
            loop.step_on(mine(index, "nan"))
        assert len(loop.guard.incidents) == 2 * dist.get_rank()


def join_is_refused():
    loop = Loop(DistributedDataParallel(Net()))
    with pytest.raises(RuntimeError, match="join"), loop.model.join():
        loop.step_on(mine(0))


def poisoned_weights_on_one_rank_stop_all():
    loop = Loop()
    if dist.get_rank():
        loop.model.gain.data.fill_(torch.nan)
    with pytest.raises(NonFiniteError, match="before step 0") as caught:
        loop.step_on(mine(0))
    assert caught.value.incident.ranks == (1,)


def a_scaler_on_two_ranks():
    job = Job(faults={1: "nan", 3: "input"}, faulty_rank=1, parallel="ddp", precision="16-mixed")
    result = run("torch", job)
    assert (result.counts["scaler_overflows"], result.counts["skipped_steps"]) == (1, 1)
    assert result.is_finite()


def a_sharded_optimizer():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = DistributedDataParallel(Net())
    assert_skips(
        Loop(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam), rollback_every=1), "input"
    )


def a_checkpoint_that_one_rank_has_poisoned_is_refused_on_all():
    job = Job(faults={3: "buffer"}, model=Poisonable, faulty_rank=1, parallel="ddp")
    saver = ModelCheckpoint("saved", every_n_train_steps=1, save_last=True, save_on_exception=True)
    with pytest.raises(NonFiniteError, match="must not be saved"):
        make_trainer(job, [NanGuard(), saver], enable_checkpointing=True).fit(Module(job))
    assert [torch.load(path)["global_step"] for path in Path("saved").iterdir()] == [3, 3]


def uneven_micro_batches_that_the_loop_reduces_by_hand():
    def train(steps, guarded):
        torch.manual_seed(0)
        loop = Loop(Net(norm=False), guarded=guarded)
        for index, fault in steps:
            loop.optimizer.zero_grad()
            for _ in range(1 + 2 * dist.get_rank()):
                loop.loss(mine(index, fault)).backward()
                nn.utils.clip_grad_norm_(loop.model.parameters(), 1.0)
            for parameter in loop.model.parameters():
                dist.all_reduce(parameter.grad)
            loop.optimizer.step()
        return loop.state

    assert_same(train([(0, None), (1, "nan"), (2, None)], True), train([(0, None), (2, None)], False))


def powersgd_does_not_carry_a_bad_gradient_on():
    torch.manual_seed(0)
    model = DistributedDataParallel(Net(norm=False))
    state = PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0)
    model.register_comm_hook(state, powerSGD_hook)
    loop = Loop(model)
    for index in range(8):
        loop.step_on(mine(index, "nan" if index == 4 else None))
        assert loop.guard.step_was_skipped == (index == 4)
    assert state.error_dict
    loop.guard.audit()


def one_rank_alone_loads_weights_between_steps():
    def train(**options):
        torch.manual_seed(0)
        loop = Loop(DistributedDataParallel(Net(norm=False)), **options)
        for index in range(5):
            loop.step_on(mine(index))
            if index == 1 and dist.get_rank() == 0:
                loop.model.load_state_dict(loop.model.state_dict())
        return loop.state

    assert_same(train(rollback_every=2), train(guarded=False))


CASES = [
    uneven_micro_batches_that_the_loop_reduces_by_hand,
    powersgd_does_not_carry_a_bad_gradient_on,
    one_rank_alone_loads_weights_between_steps,
    a_checkpoint_that_one_rank_has_poisoned_is_refused_on_all,
    a_hidden_wrapper_is_found_and_bypassed_in_the_replay,
    a_collective_in_forward_never_leaves_the_replay,
    a_parameter_unused_on_one_rank,
    gradients_that_the_loop_reduces_by_hand,
    the_origin_is_known_without_no_sync_and_with_unequal_windows,
    zero_mends_in_turn_under_no_sync,
    each_model_agrees_on_its_own_group,
    poisoned_weights_on_one_rank_stop_all,
    a_scaler_on_two_ranks,
    a_sharded_optimizer,
    join_is_refused,
]


@pytest.mark.heavy
@pytest.mark.parametrize("case", CASES)
def test_on_two_ranks(case):
    on_ranks(case)
