"""No poison survives: buffers, audits, rollback and the state before the first step."""

import pytest
import torch
from torch import nn
from torch.ao.quantization import FakeQuantize, PerChannelMinMaxObserver

from nanguard import Counts, NonFiniteError

from harness import Job, Net, assert_same, assert_skips_exactly, batch_for, run
from harness.job import INF, NAN
from harness.loop import Loop

LARGE = 100_000


class Remembers(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("rebound", torch.zeros(4))
        self.register_buffer("growing", torch.zeros(0))
        self.register_buffer("queue", torch.zeros(LARGE))
        self.register_buffer("codebook", torch.zeros(LARGE))
        self.register_buffer("late", None)
        self.register_buffer("mask", torch.ones(LARGE))

    def forward(self, batch):
        mean = batch["x"].mean(0)
        self.rebound = 0.9 * self.rebound + mean
        self.growing = torch.cat([self.growing, mean])
        self.queue[:4] += mean
        self.codebook.data[:4] += mean  # no new version
        self.late = mean if self.late is None else self.late
        return super().forward(batch)


@pytest.mark.parametrize("faults", [{0: "input"}, {4: "input", 7: "nan"}, {1: "loss", 2: "input"}])
def test_buffers_are_undone_however_they_change(way, device, faults, said):
    assert_skips_exactly(way, Job(4, faults, accumulate=2, model=Remembers, device=device))
    assert not any("undone" in message for message in said())


def test_a_change_that_cannot_be_undone_is_reported(said):
    model = Net()
    model.register_buffer("table", torch.zeros(LARGE))
    loop = Loop(model).run(None, None)
    model.table.data.add_(1)
    loop.run("nan")
    assert "nanguard: step 2 changed buffers that could not be undone: table" in said()


def test_what_the_loop_does_to_buffers_between_steps_stays():
    loop = Loop().run(None)
    loop.model.norm.running_mean.fill_(7)
    loop.run("input")
    assert loop.model.norm.running_mean.tolist() == [7] * 8


def test_poison_that_reaches_a_buffer_before_the_forward_is_undone():
    loop = Loop().run(None)
    before = loop.state
    loop.model.norm.running_mean.fill_(NAN)
    assert_same(loop.run("input").state, before)


def test_a_state_loaded_after_protect_is_the_one_restored():
    trained, model = Loop().run(None, None), Net()
    loop = Loop(model, loss=model.forward, watch=False)  # no forward is seen
    model.load_state_dict(trained.model.state_dict())
    loop.run("input")
    assert_same(model.state_dict(), trained.model.state_dict())


def test_a_cache_that_grew_stays_grown():
    model = Net()
    model.register_buffer("cache", torch.ones(2), persistent=False)
    loop = Loop(model, loss=lambda batch: (setattr(model, "cache", torch.ones(9)), model(batch))[1]).run(
        "nan"
    )
    assert len(loop.model.cache) == 9


def poisons(at, what):
    def make(parameters):
        optimizer, updates = torch.optim.AdamW(parameters, 0.01), []

        def poison(*_):
            updates.append(None)
            if len(updates) - 1 in at:
                parameter = optimizer.param_groups[0]["params"][0]
                (parameter.data if what == "weights" else optimizer.state[parameter]["exp_avg_sq"])[0] = INF

        optimizer.register_step_post_hook(poison)
        return optimizer

    return make


@pytest.mark.parametrize("what", ["weights", "optimizer_state"])
def test_the_first_update_is_audited(way, what):
    with pytest.raises(NonFiniteError, match=r"\+Inf in .*shift") as caught:
        run(way, Job(optimizer=poisons({0}, what)))
    incident = caught.value.incident
    assert (incident.step, incident.reasons, incident.cause.phase) == (0, (what,), "optimizer")
    assert list(incident.parameters.values()) == [Counts(posinf=1)]


def test_later_damage_is_found_at_the_next_audit_or_bad_step(way):
    for what, step in (("optimizer_state", 4), ("weights", 3)):
        with pytest.raises(NonFiniteError) as caught:
            run(way, Job(optimizer=poisons({2}, what)), audit_every=4)
        assert caught.value.incident.step == step
        assert what in caught.value.incident.reasons


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
@pytest.mark.parametrize(
    ("every", "at", "lost"),
    [(1, {0}, (0,)), (1, {1, 2, 3, 6}, (1, 2, 3, 6)), (3, {2}, (1, 2, 3)), (3, {4, 8}, (4, 5, 6, 7, 8, 9))],
)
def test_rollback_is_exact_any_number_of_times(way, device, precision, every, at, lost):
    job = Job(
        12, optimizer=poisons(at, "optimizer_state"), precision=precision, device=device, model=Remembers
    )
    result = run(way, job, rollback_every=every)
    oracle = Job(
        12, optimizer=poisons((), ""), precision=precision, device=device, model=Remembers, left_out=lost
    )
    assert_same(result, run(way, oracle, guarded=False))
    assert [incident.action for incident in result.guard.incidents] == ["rolled_back"] * len(at)
    assert result.counts["rollbacks"] == len(at)


def test_a_bad_step_that_finds_poisoned_weights_rolls_back():
    loop = Loop(rollback_every=10).run(None)
    saved = loop.state
    loop.run(None, None).model.gain.data.fill_(NAN)
    assert_same(loop.run(None).state, saved)
    assert loop.guard.incidents[0].reasons == ("loss", "gradients", "weights")


def test_rollbacks_without_progress_end(way):
    with pytest.raises(NonFiniteError, match="4 rollbacks in a row have made no progress"):
        run(way, Job(9, optimizer=poisons(range(2, 9), "weights")), rollback_every=1, patience=None)


def test_audit_serves_a_loop_that_saves_by_itself():
    loop = Loop().run(None, None)
    loop.guard.audit()
    loop.model.norm.running_var.fill_(torch.inf)
    with pytest.raises(NonFiniteError, match=r"must not be saved: .* in buffers \(norm\.running_var\)"):
        loop.guard.audit()


def test_poisoned_weights_do_not_start(way):
    def model():
        net = Net()
        net.last.bias.data[1] = NAN
        return net

    with pytest.raises(NonFiniteError, match=r"before step 0: NaN in weights \(.*last\.bias\)"):
        run(way, Job(model=model))


def test_poisoned_weights_do_not_resume():
    loop = Loop().run(None)
    loop.model.load_state_dict(loop.model.state_dict() | {"gain": torch.tensor([INF])})
    with pytest.raises(NonFiniteError, match="before step 1"):
        loop.run(None)


def test_suspicious_constants_get_a_warning_with_their_indices(way, said):
    def model():
        net = Net()
        net.register_buffer("mean", torch.tensor([[0, NAN], [-INF, NAN]]))
        net.std = nn.Parameter(torch.tensor([1, INF, 1]), requires_grad=False)
        return net

    assert run(way, Job(model=model), audit_every=1).guard.incidents == []
    frozen, buffer = said()
    assert "std, of shape (3,), holds +Inf before the first step, at flat indices [1]" in frozen
    assert "mean, of shape (2, 2), holds NaN before the first step, at flat indices [1, 3]" in buffer


class Healthy(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.full((4, 4), -INF).triu(1))
        self.register_buffer("built_later", None)
        self.quantise, self.idle = FakeQuantize(), FakeQuantize()
        self.observe = PerChannelMinMaxObserver(ch_axis=1)

    def forward(self, batch):
        self.built_later = self.mask.clone()
        padded = torch.cat([batch["y"], torch.full((6, 1), NAN)], 1)
        labels = padded[~padded.isnan()].view(6, 2)
        return super().forward(batch | {"x": self.quantise(self.observe(batch["x"])), "y": labels})


class KeepsInf(torch.optim.SGD):
    def step(self, closure=None):
        loss = super().step(closure)
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter].setdefault("best", torch.full_like(parameter, INF))
        return loss


def test_no_false_alarms(way, said):
    job = Job(model=Healthy, optimizer=lambda parameters: KeepsInf(parameters, 0.01))
    assert_same(run(way, job, rollback_every=1), run(way, job, guarded=False))
    assert said() == []


def test_observers_go_back_to_their_start(way):
    result = run(way, Job(1, {0: "nan"}, model=Healthy))
    assert [value.tolist() for key, value in result.state.items() if key.endswith("min_val")] == [
        INF,
        INF,
        [],
    ]


def test_large_float16_gradients_are_healthy(way):
    def make_batch(index, fault, rank):
        return batch_for(index, "large", rank)

    class Wide(Net):
        def forward(self, batch):
            return super().forward(batch) + self.first.weight.float().sum() * 6e4

    job = Job(model=Wide, make_batch=make_batch, precision="16-true", clip="value", optimizer="sgd")
    assert run(way, job).guard.incidents == []
