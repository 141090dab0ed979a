"""``protect`` in loops as people really write them."""

import copy
import gc
import io
import pickle
import warnings
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import nanguard
from nanguard import Counts

from harness import Net, assert_same, batch_for
from harness.loop import Loop


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (
            {"policy": "ignore"},
            ValueError,
            r"policy must be one of \('skip', 'zero', 'raise', 'drop'\), not 'ignore'",
        ),
        ({"patience": 0}, ValueError, "patience must be a positive integer or None"),
        ({"audit_every": 2.5}, ValueError, "audit_every must be a positive integer"),
        ({"rollback_every": True}, ValueError, "rollback_every must be a positive integer"),
        ({"diagnose": "no"}, ValueError, "diagnose must be True or False"),
        ({"log_dir": 3}, ValueError, "log_dir must be a path"),
        ({"on_incident": "print"}, ValueError, "on_incident must be callable"),
        ({"polcy": "skip"}, TypeError, "unknown option 'polcy'; the options are policy, patience"),
    ],
)
def test_a_wrong_option_names_what_is_allowed(options, error, message):
    with pytest.raises(error, match=message):
        Loop(**options)


def test_wrong_arguments_are_named():
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for arguments, message in (
        ((optimizer, model), "model must"),
        ((model, []), "optimizer must"),
        ((model, optimizer, "skip"), "scaler must"),
    ):
        with pytest.raises(TypeError, match=message):
            nanguard.protect(*arguments)
    nanguard.protect(model, optimizer)
    with pytest.raises(RuntimeError, match="has a guard already"):
        nanguard.protect(model, optimizer)


def test_the_optimizer_keeps_its_guard_alive_and_the_model_does_not():
    model, incidents = Net(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    nanguard.protect(model, optimizer, on_incident=incidents.append)
    gc.collect()
    model(batch_for(0, "nan")).backward()
    optimizer.step()
    assert len(incidents) == 1
    reference = weakref.ref(optimizer)
    del optimizer
    gc.collect()
    assert reference() is None
    model(batch_for(0, "nan")).backward()
    assert not nanguard.scan(model).finite


def test_copies_of_a_guarded_model_know_nothing_of_the_guard():
    loop = Loop().run(None, "nan")
    loop.loss(batch_for(0, "nan")).backward()  # a verdict is pending
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        data = pickle.dumps((loop.model, loop.optimizer))
        torch.save(loop.model, io.BytesIO())
    assert b"nanguard" not in data
    for twin in (copy.deepcopy(loop.model), pickle.loads(data)[0]):
        assert vars(twin).keys() == vars(Net()).keys()
        twin(batch_for(0, "nan")).backward()
        assert not nanguard.scan(twin).finite


def test_remove_leaves_no_trace():
    model, scaler = Net(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.Adam(model.parameters())
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    before = [dict(vars(each)) for each in (model, optimizer, scaler)]
    guard = nanguard.protect(model, optimizer, scaler)
    model(batch_for(0, "nan")).backward()
    guard.remove()
    assert [vars(each) for each in (model, optimizer, scaler)] == before
    assert not any(
        (
            model._forward_pre_hooks,
            model._load_state_dict_post_hooks,
            optimizer._optimizer_load_state_dict_post_hooks,
        )
    )
    assert not any(p._backward_hooks or p._post_accumulate_grad_hooks for p in model.parameters())
    guard.watch(model)(batch_for(0, "nan")).backward()
    optimizer.step()
    assert model.shift.isnan().any()


@pytest.mark.parametrize("scheduler_first", [True, False])
def test_schedulers_see_an_ordinary_optimizer(scheduler_first):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    make = partial(torch.optim.lr_scheduler.StepLR, optimizer, 1)
    scheduler = make() if scheduler_first else None
    loop = Loop(model, optimizer)
    scheduler = scheduler or make()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        loop.run("nan")
        scheduler.step()
    assert loop.guard.step_was_skipped


DISCARDS = {
    "optimizer": lambda loop: loop.optimizer.zero_grad(),
    "optimizer in place": lambda loop: loop.optimizer.zero_grad(set_to_none=False),
    "model": lambda loop: loop.model.zero_grad(),
    "model in place": lambda loop: loop.model.zero_grad(set_to_none=False),
    "by hand": lambda loop: [setattr(p, "grad", None) for p in loop.model.parameters()],
}


@pytest.mark.parametrize("discard", DISCARDS)
@pytest.mark.parametrize("fault", ["nan", "loss"])
def test_discarded_gradients_take_their_verdict_with_them(discard, fault):
    loop = Loop()
    loop.loss(batch_for(0, fault)).backward()
    DISCARDS[discard](loop)
    loop.loss(batch_for(1)).backward()
    loop.optimizer.step()
    assert (loop.guard.incidents, loop.guard.step_was_skipped) == ([], False)


def test_a_loss_counts_if_and_only_if_it_reaches_backward():
    loop = Loop()
    loop.loss(batch_for(0, "loss"))
    with torch.no_grad():
        loop.loss(batch_for(0, "loss"))
    assert [each.action for each in loop.run(None).guard.incidents] == ["noted"]
    assert not loop.guard.step_was_skipped
    loss = loop.loss(batch_for(1, "loss"))
    loop.optimizer.zero_grad()
    loss.backward()
    loop.optimizer.step()
    assert (loop.guard.incidents[1].action, loop.guard.incidents[1].reasons) == ("skipped", ("loss",))


def test_zero_mends_each_backward_in_turn():
    loop = Loop(policy="zero")
    for fault in ("nan", "posinf", None):
        loop.loss(batch_for(0, fault)).backward()
        assert nanguard.scan(loop.model).finite
    loop.optimizer.step()
    (incident,) = loop.guard.incidents
    assert incident.parameters == {"shift": Counts(nan=1, posinf=1)}


def test_a_gradient_that_the_loop_spoils_after_backward_is_seen():
    loop = Loop()
    loop.loss(batch_for(0)).backward()
    loop.model.gain.grad[0] = torch.inf
    loop.optimizer.step()
    assert loop.guard.incidents[0].parameters == {"gain": Counts(posinf=1)}


def test_a_step_with_a_closure():
    loop = Loop().run(None)
    before = loop.state

    def closure(fault):
        loop.optimizer.zero_grad()
        loss = loop.loss(batch_for(1, fault))
        loss.backward()
        return loss

    assert loop.optimizer.step(partial(closure, "input")).isnan()
    assert_same(loop.state, before)
    assert loop.optimizer.step(closure=partial(closure, None)).isfinite()
    assert loop.state["/optimizer/0/step"] == 2


def test_an_optimizer_that_ignores_its_closure_is_refused():
    class Deaf(torch.optim.SGD):
        def step(self, closure):
            super().step()

    model = Net()
    with pytest.raises(RuntimeError, match="Deaf: its step never evaluated the closure"):
        Loop(model, Deaf(model.parameters(), 0.1)).optimizer.step(lambda: None)


def test_a_step_with_no_gradient_is_clean():
    loop = Loop(loss=Net()).run(None, None)
    assert (loop.guard.incidents, loop.guard.step_was_skipped) == ([], False)


def test_two_optimizers_get_a_verdict_each():
    model = nn.ModuleDict({"maker": Net(), "judge": Net()})
    optimizers = {name: torch.optim.Adam(part.parameters()) for name, part in model.items()}
    guard = nanguard.protect(model, list(optimizers.values()), patience=2)
    loss = guard.watch(lambda name, batch: model[name](batch))
    for fault in ("loss", None, "input"):
        for name in optimizers:
            loss(name, batch_for(0, fault if name == "judge" else None)).backward()
        for name, optimizer in optimizers.items():
            optimizer.step()
            optimizer.zero_grad()
            assert guard.step_was_skipped == (name == "judge" and fault is not None)
    assert [int(next(iter(each.state.values()))["step"]) for each in optimizers.values()] == [3, 1]
    assert guard.metrics.compute()["steps"] == 6
    guard.audit()


def test_two_guards_on_one_model_both_see_the_fault():
    model = Net()
    optimizers = [torch.optim.Adam(part) for part in ([model.shift], [model.gain])]
    guards = [nanguard.protect(model, optimizer) for optimizer in optimizers]
    model(batch_for(0, "input")).backward()
    for optimizer in optimizers:
        optimizer.step()
    assert [guard.step_was_skipped for guard in guards] == [True, True]


def test_parameters_thawed_or_added_later_are_seen_before_clipping():
    model = Net()
    model.shift.requires_grad_(False)
    loop = Loop(model).run(None)
    model.shift.requires_grad_(True)
    model.extra = nn.Parameter(torch.ones(2))
    loop.optimizer.add_param_group({"params": [model.extra]})
    for loss, name in (
        (model(batch_for(1, "posinf")), "shift"),
        (model(batch_for(1)) + (model.extra * torch.inf).sum(), "extra"),
    ):
        loss.backward()
        nn.utils.clip_grad_value_(model.parameters(), 1)
        loop.optimizer.step()
        assert list(loop.guard.incidents[-1].parameters) == [name]


def test_a_master_weight_optimizer():
    class MasterWeights:
        def __init__(self, parameters):
            self.pairs = [(p, p.detach().float().requires_grad_()) for p in parameters]
            self.inner = torch.optim.Adam([master for _, master in self.pairs], 0.01)
            self.param_groups, self.state = self.inner.param_groups, self.inner.state

        def zero_grad(self):
            for parameter, master in self.pairs:
                parameter.grad = master.grad = None

        def step(self):
            for parameter, master in self.pairs:
                master.grad = parameter.grad.float()
            self.inner.step()
            for parameter, master in self.pairs:
                parameter.data.copy_(master)

    model = Net().bfloat16()
    loop = Loop(model, MasterWeights(model.parameters())).run(None)
    before = loop.state
    assert_same(loop.run("nan").state, before)
    assert loop.guard.incidents[0].parameters == {"shift": Counts(nan=1)}


def test_reentrant_checkpointing_is_looked_at_once_at_the_end():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 2)).requires_grad_(True)
    model[0].requires_grad_(False)
    seen = []

    def loss(x):
        h = model[0](x).requires_grad_()
        h.register_hook(lambda _: seen.append(nanguard.scan(model).finite))
        return checkpoint(model[2], checkpoint(model[1], h, use_reentrant=True), use_reentrant=True).sum()

    loop = Loop(model, loss=loss, diagnose=False)
    loop.loss(torch.full((1, 2), torch.nan)).backward()
    loop.optimizer.step()
    assert (seen, nanguard.scan(model).finite) == ([False], True)
    assert loop.guard.incidents[0].parameters == {"1.weight": Counts(nan=4), "2.weight": Counts(nan=4)}


def test_lazy_modules(said):
    model = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d())
    loop = Loop(model, loss=lambda x: model(x).square().mean(), rollback_every=1)
    loop.step_on(torch.randn(4, 2))
    before = loop.state
    loop.step_on(torch.full((4, 2), torch.nan))
    assert_same(loop.state, before)


@pytest.mark.parametrize("inside", [True, False])
def test_torch_compile_gets_no_graph_break(inside):
    torch.compiler.reset()
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    loop = Loop(model if inside else compiled, loss=lambda x: compiled(x).square().mean(), watch=inside)
    loop.step_on(torch.randn(4, 2))
    before = loop.state
    with torch.compiler.set_stance("fail_on_recompile"):
        loop.step_on(torch.tensor([[1, 2], [3, 4], [torch.nan, 5], [6, 7]]))
        assert_same(loop.state, before)
        loop.step_on(torch.randn(4, 2))
    assert loop.cause.samples == (2,)


def test_a_loop_that_compiles_its_whole_step():
    torch.compiler.reset()
    model = nn.Linear(2, 2)
    loop = Loop(model, watch=False)

    @torch.compile(backend="aot_eager")
    def step(x):
        loop.optimizer.zero_grad()
        model(x).sum().backward()
        nn.utils.clip_grad_value_(model.parameters(), 1.0)
        loop.optimizer.step()

    for value in (1.0, 1.0, torch.inf, 1.0):
        step(torch.tensor([[value, 1.0]]))
    assert [(each.step, each.parameters) for each in loop.guard.incidents] == [
        (2, {"weight": Counts(posinf=2)})
    ]
    assert loop.state["/optimizer/0/step"] == 3
    compiled = torch._dynamo.eval_frame._debug_get_cache_entry_list
    assert not compiled(
        nanguard._core.clipping._due_before_changing
    )  # dynamo mistranslates it beside other guards


def test_skip_errors_catches_only_torchs_value_checks():
    def own_error():
        raise RuntimeError("probability tensor contains either `inf`, `nan` or element < 0")

    others = (
        own_error,
        lambda: torch.ones(2) @ torch.ones(3),
        lambda: torch.distributions.Normal(torch.ones(2), 1).log_prob(torch.ones(3)),
        lambda: torch.multinomial(torch.ones(2), 5),
    )
    for fail in others:
        with pytest.raises((RuntimeError, ValueError)):
            Loop(loss=fail, skip_errors=True).loss()
    with pytest.raises(RuntimeError, match="skip_errors with nothing watched"):
        Loop(watch=False, skip_errors=True).run(None)
