"""The guard keeps its promises when the loop changes in the middle of a run, and late in a run as early."""

import copy
import logging.config
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import nanguard
from nanguard import NonFiniteError

from harness import Job, Net, assert_same, batch_for, run
from harness.loop import Loop
from harness.ranks import on_ranks

RECOVERIES = pytest.mark.parametrize("options", [{"rollback_every": 50}, {"rewind": True}], ids=str)


def poison(loop, parameter=None):
    (loop.model.gain if parameter is None else parameter).data.fill_(torch.nan)
    return loop.run(None)


def actions(loop):
    return [incident.action for incident in loop.guard.incidents]


def rate(loop):
    return loop.optimizer.param_groups[0]["lr"]


def clipped_step(loop, fault=None, before_clipping=lambda: None):
    loop.optimizer.zero_grad()
    loop.loss(batch_for(loop.steps, fault)).backward()
    before_clipping()
    nn.utils.clip_grad_norm_(loop.model.parameters(), 1.0)
    loop.optimizer.step()
    loop.steps += 1


@pytest.mark.parametrize("earlier_steps", [0, 30])
@pytest.mark.parametrize("through_data", [False, True])
def test_an_inf_that_the_loop_clamps_is_applied_as_clamped_early_and_late(earlier_steps, through_data):
    loop = Loop(watch=False, diagnose=False)
    for _ in range(earlier_steps):
        clipped_step(loop)
    shift = loop.model.shift
    clipped_step(loop, "posinf", lambda: (shift.grad.data if through_data else shift.grad).clamp_(-1, 1))
    assert not loop.guard.incidents
    loop.guard.audit()


@pytest.mark.parametrize("zero", [lambda p: p.grad.zero_(), lambda p: setattr(p, "grad", None)])
def test_a_bad_batch_that_the_loop_throws_away_costs_no_step(zero):
    loops = Loop(watch=False), Loop(guarded=False)
    for loop in loops:
        loop.loss(batch_for(0, "nan")).backward()
        nn.utils.clip_grad_norm_(loop.model.parameters(), 1.0)
        for parameter in loop.model.parameters():
            zero(parameter)
        loop.loss(batch_for(1)).backward()
        loop.optimizer.step()
    assert_same(*(loop.state for loop in loops))


def test_a_watch_that_begins_late_sees_the_loss():
    loop = Loop(watch=False).run(None, None)
    before, loop.loss = loop.state, loop.guard.watch(loop.model)
    clipped_step(loop, "loss")
    assert_same(loop.state, before)
    assert loop.guard.incidents[0].reasons == ("loss",)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e25])
def test_an_edit_after_the_clip_is_seen(dtype, value):
    loop = Loop(model := nn.Linear(3, 2, dtype=dtype), watch=False)
    for step in range(3):
        before = loop.state
        loop.optimizer.zero_grad()
        model(torch.ones(3, dtype=dtype)).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        if step == 2:
            model.bias.grad.data[1] = value
        loop.optimizer.step()
    assert_same(loop.state, before)


def test_the_loops_own_gradient_hooks_outlast_the_guard():
    loop, calls = Loop(watch=False), []
    loop.model.gain.register_hook(lambda _: calls.append("early"))
    loop.run(None).guard.remove()
    loop.model.gain.register_hook(lambda _: calls.append("late"))
    loop.run(None)
    assert calls == ["early", "early", "late"]


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize(
    "options", [{}, {"policy": "drop", "rollback_every": 2, "skip_spikes": True}], ids=str
)
def test_a_parameter_that_is_listed_twice(way, options):
    def twice(parameters):
        parameters = list(parameters)
        return torch.optim.SGD([*parameters, parameters[0]], 0.01, momentum=0.9)

    job = Job(faults={2: "posinf"}, optimizer=twice)
    result = run(way, job, **options)
    assert_same(result, run(way, job.without_bad_steps(), guarded=False))
    assert list(result.guard.incidents[0].parameters.values()) == [nanguard.Counts(posinf=1)]


class Growing(Net):
    def __init__(self):
        super().__init__()
        self.points = nn.ParameterList([torch.ones(3)])
        self.register_buffer("radii", torch.ones(3))

    def forward(self, batch):
        return super().forward(batch) + (self.points[0] * self.radii).square().sum() + self.points[-1].sum()


def add_a_group(loop):
    loop.model.points.append(torch.ones(2))
    loop.optimizer.add_param_group({"params": [loop.model.points[-1]], "lr": 0.5})


def grow(loop, in_place):
    old, held = loop.model.points[0], loop.optimizer.param_groups[0]["params"]
    state, loop.model.radii = loop.optimizer.state.pop(old), torch.ones(6)
    if in_place:
        old.data, old.grad = old.data.repeat(2), None
    else:
        loop.model.points[0] = nn.Parameter(old.data.repeat(2))
        held[:] = [loop.model.points[0] if each is old else each for each in held]
    loop.optimizer.state[loop.model.points[0]] = {k: v.repeat(2) if v.ndim else v for k, v in state.items()}


def freeze_one(loop):
    frozen, held = loop.model.shift.requires_grad_(False), loop.optimizer.param_groups[0]["params"]
    held[:] = [each for each in held if each is not frozen]
    del loop.optimizer.state[frozen]


@RECOVERIES
def test_there_is_no_going_back_to_a_state_of_other_parameters(options):
    loop = Loop(Growing(), diagnose=False, **options).run(None, None, None)
    add_a_group(loop)
    with pytest.raises(NonFiniteError, match="NaN in weights"):
        poison(loop)


@RECOVERIES
@pytest.mark.parametrize("steps_after", [1, 3])
@pytest.mark.parametrize(
    "change", [add_a_group, partial(grow, in_place=False), partial(grow, in_place=True), freeze_one]
)
def test_going_back_after_the_parameters_have_changed(change, steps_after, options):
    loop = Loop(Growing(), diagnose=False, **options).run(None, None, None)
    change(loop)
    changed, points = loop.state, loop.model.points[-1].detach().clone()
    loop.run(*[None] * steps_after)
    poison(loop, loop.model.points[-1])
    assert actions(loop) == ["rolled_back"]
    if change is not freeze_one:
        assert torch.equal(loop.model.points[-1], points)
    if "rollback_every" in options:  # a state that the run really had
        assert_same(
            {k: v for k, v in loop.state.items() if "optimizer" not in k},
            {k: v for k, v in changed.items() if "optimizer" not in k},
        )
    loop.optimizer.load_state_dict(loop.optimizer.state_dict())
    loop.run(None, None).guard.audit()
    assert actions(loop) == ["rolled_back"]


@RECOVERIES
@pytest.mark.parametrize("has_scheduler", [False, True])
def test_a_rate_that_was_lowered_by_hand_stays_low(has_scheduler, options):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5) if has_scheduler else None
    loop = Loop(model, optimizer, diagnose=False, **options)
    for step in range(5):
        if step == 3:
            optimizer.param_groups[0].update(lr=1e-5, weight_decay=0.1)
        loop.run(None)
        if scheduler:
            scheduler.step()
    poison(loop)
    assert (rate(loop), optimizer.param_groups[0]["weight_decay"]) == (1e-5, 0.1)
    assert not scheduler or scheduler.last_epoch <= 1


@RECOVERIES
@pytest.mark.parametrize(
    "make",
    [
        partial(torch.optim.swa_utils.SWALR, swa_lr=1e-3),
        partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=9),
    ],
)
def test_a_scheduler_that_is_made_later_goes_back_to_its_start(make, options):
    loop = Loop(diagnose=False, **options).run(None, None, None)
    scheduler, rates = make(loop.optimizer), []
    for step in range(7):
        rates.append(rate(loop))
        if not (poison(loop) if step == 3 else loop.run(None)).guard.step_was_skipped:
            scheduler.step()
    assert rates[4:] == rates[:3]


def swap(model, other):
    own = copy.deepcopy(model.state_dict())
    model.load_state_dict(other.state_dict())
    model.load_state_dict(own)


@pytest.mark.parametrize("swaps_at", [2, 5])
def test_swapping_weights_in_and_out_does_not_change_a_rewind(swaps_at):
    def train(swaps):
        loop, average = Loop(rewind=True, diagnose=False), Net()
        for step in range(25):
            if step == 4:
                loop.model.gain.data.fill_(1e30)
            if swaps and step == swaps_at:
                swap(loop.model, average)
            loop.run(None)
        assert "rolled_back" in actions(loop)
        return loop.state

    assert_same(train(True), train(False))


@RECOVERIES
def test_a_loaded_state_is_returned_to_unless_it_is_bad(options):
    loop, other = Loop(diagnose=False, **options).run(None, None), Net()
    loop.model.load_state_dict(other.state_dict())
    assert_same(poison(loop.run(None, None)).model.state_dict(), other.state_dict())
    loop.model.load_state_dict(other.state_dict() | {"gain": torch.tensor([torch.nan])})
    assert_same(loop.run(None).model.state_dict(), other.state_dict())
    assert actions(loop) == ["rolled_back"] * 2


@pytest.mark.parametrize("options", [{}, {"rollback_every": 50}], ids=str)
def test_a_load_does_not_make_a_poisoned_buffer_acceptable(options):
    loop = Loop(**options).run(None, None)
    loop.model.norm.running_var.fill_(torch.inf)
    swap(loop.model, Net())
    with pytest.raises(NonFiniteError, match="running_var"):
        loop.run(None).guard.audit()


@pytest.mark.parametrize("steps_after", [0, 1])
def test_the_state_of_a_module_that_was_added_is_restored(steps_after):
    class Centre(nn.Module):
        def __init__(self):
            super().__init__()
            self.centre = torch.zeros(8)

        def forward(self, x):
            self.centre = self.centre + x.detach().mean(0) / 10
            return x - self.centre

    loops = Loop(), Loop(guarded=False)
    for loop, faults in zip(loops, (["input"], []), strict=True):
        loop.run(None, None).model.norm = nn.Sequential(nn.BatchNorm1d(8, affine=False), Centre())
        loop.run(*[None] * steps_after, *faults).step_on(batch_for(9))
    assert_same(*(loop.state for loop in loops))


def _rename(model):
    model.register_buffer("renamed", model._buffers.pop("seen"))


@pytest.mark.parametrize("steps_after", [0, 1])
@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model.seen, "data", torch.ones(8)),
        lambda model: setattr(model.seen, "data", torch.full((1,), 0.1, dtype=torch.float64)),
        lambda model: setattr(model, "seen", torch.ones(1)),
        lambda model: model.large.add_(1),
        _rename,
    ],
    ids=["shape", "dtype", "tensor", "large", "name"],
)
def test_a_buffer_that_the_loop_has_changed_is_restored_as_it_left_it(change, steps_after):
    def take_in(model, args):
        for name in model._buffers.keys() - {"large"}:
            model._buffers[name].add_(args[0]["x"].mean())
        if not args[0]["x"].isfinite().all():
            model.large.mul_(2)

    loops = []
    for guarded, faults in ((True, ["input"]), (False, [])):
        torch.manual_seed(0)
        model = Net()
        model.register_buffer("seen", torch.zeros(1))
        model.register_buffer("large", torch.ones(300, 300))
        model.register_forward_pre_hook(take_in)
        loops.append(loop := Loop(model, guarded=guarded).run(None, None, None))
        change(model)
        loop.run(*[None] * steps_after, *faults).step_on(batch_for(9))
    assert actions(loops[0]) == ["skipped"]
    assert_same(*(loop.state for loop in loops))


@pytest.mark.parametrize("way", ["lightning", "trainer"])
def test_a_fit_that_ends_with_poisoned_weights_raises_or_rolls_back(way):
    def optimizer(parameters):
        made, updates = torch.optim.SGD(parameters, 0.01), []

        def poison_the_last(*_):
            updates.append(None)
            if len(updates) == 4:
                made.param_groups[0]["params"][0].data.fill_(torch.nan)

        made.register_step_post_hook(poison_the_last)
        return made

    with pytest.raises(NonFiniteError, match="training has ended with NaN in weights"):
        run(way, Job(4, optimizer=optimizer))
    result = run(way, Job(4, optimizer=optimizer), rollback_every=50)
    assert [incident.action for incident in result.guard.incidents] == ["rolled_back"]


@pytest.mark.parametrize("watch", [True, False])
def test_a_state_dict_just_after_a_batch_that_was_passed_over_is_finite(watch):
    loop = Loop(Net(norm=True), watch=watch).run(None, None, None)
    assert loop.loss(batch_for(3, "input")).isnan()
    assert all(each.isfinite().all() for each in copy.deepcopy(loop.model.state_dict()).values())
    assert [each.action for each in loop.guard.incidents] == ["noted"]


def test_a_state_whose_saving_was_put_off_is_audited_again():
    loop = Loop(Net(norm=True), rollback_every=50).run(None, None)
    loop.model.load_state_dict(copy.deepcopy(Net(norm=True).state_dict()))
    loop.run("nan")
    next(each for name, each in loop.model.named_buffers() if "var" in name).data[0] = torch.nan
    loop.run(None, None)
    assert [each.action for each in loop.guard.incidents] == ["skipped", "rolled_back"]
    loop.guard.audit()


def test_a_dropped_step_is_audited_and_blames_no_sound_batch():
    model = nn.Embedding(4, 2)
    loop = Loop(model, loss=lambda tokens: model(tokens).sum(), policy="drop")
    loop.step_on(torch.tensor([0, 1]))
    model.weight.data[3] = torch.nan
    for tokens in ([0, 1], [2, 3]):
        loop.loss(torch.tensor(tokens)).backward()
    with pytest.raises(NonFiniteError, match="NaN in weights") as caught:
        loop.optimizer.step()
    assert not caught.value.incident.cause.samples


def test_a_dropped_batch_whose_forward_came_before_another_backward():
    loop = Loop(policy="drop").run(None)
    for loss in [loop.loss(batch_for(1)), loop.loss(batch_for(2, "input"))]:
        loss.backward()
    loop.optimizer.step()
    loop.guard.audit()
    assert actions(loop) == ["dropped"]


@pytest.mark.parametrize("sparse", [False, True])
def test_the_gradients_can_be_read_after_an_error_that_was_skipped(sparse):
    model = nn.Embedding(4, 1, sparse=sparse)

    def loss(scale):
        return torch.distributions.Normal(model(torch.tensor([1])) * scale, 1).log_prob(torch.ones(())).sum()

    optimizer = (torch.optim.SparseAdam if sparse else torch.optim.Adam)(model.parameters())
    loop = Loop(model, optimizer, loss, skip_errors=True, policy="drop")
    loop.loss(torch.nan).backward()
    assert model.weight.grad.to_dense().tolist() == [[0]] * 4
    loop.loss(1.0).backward()
    optimizer.step()
    assert actions(loop) == ["dropped"]


def try_a_backward_and_then_wrap():
    trainers = torch.distributed.new_group([0, 1])
    if (rank := torch.distributed.get_rank()) < 2:
        loop = Loop(watch=False)
        loop.loss(batch_for(0)).backward()
        loop.loss = nn.parallel.DistributedDataParallel(loop.model, process_group=trainers)
        assert loop.run(None, "nan" if rank else None).guard.incidents[0].ranks == (1,)


@pytest.mark.heavy
def test_a_backward_before_ddp_does_not_fix_the_group():
    on_ranks(try_a_backward_and_then_wrap, size=3)


class WithLoss(Net):
    def loss(self, batch):
        return self(batch)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize("watched", [lambda m: m.loss, lambda m: m, lambda m: partial(WithLoss.forward, m)])
def test_a_copy_of_a_model_with_a_watched_method_runs_on_its_own_weights(watched, duplicate):
    loop = Loop(WithLoss(), watch=False)
    loop.loss = loop.model.loss = loop.guard.watch(watched(loop.model))
    twin = duplicate(loop.model)
    twin.loss(batch_for(0)).backward()
    assert twin.gain.grad is not None
    assert loop.model.gain.grad is None
    assert loop.run("loss").guard.step_was_skipped


def test_messages_outlast_a_logging_configuration_that_does_not_name_them(said):
    loop, loggers = Loop(), logging.root.manager.loggerDict.values()
    logging.getLogger("nanguard")
    enabled = [each for each in loggers if isinstance(each, logging.Logger) and not each.disabled]
    try:
        logging.config._handle_existing_loggers(
            [each.name for each in enabled], [], True
        )  # as dictConfig does
        loop.run("nan")
    finally:
        for each in enabled:
            each.disabled = False
    assert "skipped step 0" in said()[0]
