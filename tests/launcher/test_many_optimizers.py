"""``nanguard run`` on scripts that make one optimizer after another: sweeps, and federated clients."""

import copy
import gc
import weakref

import pytest
import torch
from torch.nn.functional import mse_loss
from torch.optim import SGD, Adam
from torch.utils.data import DataLoader, TensorDataset

from harness import assert_same
from harness.events import scalars
from harness.launched import Launched
from harness.unedited import batches, fit, net, state

CLIENTS = 12


def sweep():
    models = []
    for job in range(3):
        model = net(job)
        fit(model, Adam(model.parameters()), batches(bad=range(1, job + 2)))
        models.append(weakref.ref(model))
    del model
    gc.collect()
    return [each() is None for each in models]


def test_each_job_counts_from_its_own_first_step_and_none_is_kept_alive(launched):
    outcome = launched(sweep)
    assert outcome.value == [True] * 3
    assert outcome.steps == [1, 1, 2, 1, 2, 3]
    assert [line.partition(" steps")[0] for line in outcome.said if line.startswith("summary")] == [
        f"summary: run {job} (Adam on Sequential): {job} of 6" for job in (1, 2, 3)
    ]


@pytest.mark.heavy
def test_each_job_has_its_own_tensorboard_tags(tmp_path):
    with Launched(tmp_path, "--log-dir", "logs") as launched:
        launched(sweep)
    assert scalars("logs", "nanguard/skipped_steps")[-1] == (5, 1)
    assert scalars("logs", "nanguard/run 3 (Adam on Sequential)/skipped_steps")[-1] == (5, 3)


def train_client(model, optimizer, scaler, data):
    """It zeroes the gradients last, so a forward is the first sign that an optimizer is in use again."""
    for x, y in data:
        scaler.scale(mse_loss(model(x), y)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


def federated(clients_keep, scales, **data):
    """Two rounds. Each client's first batch may be bad."""
    server, scaler = net(), torch.amp.GradScaler("cpu", 4.0, enabled=scales)
    models, optimizers = {}, {}
    for client in [*range(CLIENTS)] * 2:
        if clients_keep == "the server's model":
            models[client] = server
        elif client not in models or clients_keep == "nothing":
            models[client] = copy.deepcopy(server)
        if client not in optimizers or clients_keep != "model and optimizer":
            optimizers[client] = SGD(models[client].parameters(), 0.01, momentum=0.9)
        train_client(models[client], optimizers[client], scaler, batches(**data)[:-3])
    return state(*models.values(), *optimizers.values())


@pytest.mark.parametrize(
    ("clients_keep", "scales", "steps"),
    [
        ("the server's model", False, list(range(0, 6 * CLIENTS, 3))),
        ("nothing", True, [0] * 2 * CLIENTS),
        ("model", False, [0] * CLIENTS + [3] * CLIENTS),
        ("model and optimizer", True, [0] * CLIENTS + [3] * CLIENTS),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_client_is_guarded(launched, clients_keep, scales, steps):
    outcome = launched(federated, clients_keep, scales, bad=[0])
    assert_same(outcome.value, federated(clients_keep, scales, left_out=[0]))
    assert outcome.steps == steps
    assert "not guarded" not in outcome.output


def work_for_each_client(copies):
    """Return the searches of the heap, and how many hooks and wrappers there are after each client."""
    server, scaler, searches, sizes = net(), torch.amp.GradScaler("cpu"), [], []
    gc.disable()
    for client in range(2 * CLIENTS):
        model = copy.deepcopy(server) if copies else server
        train_client(model, SGD(model.parameters(), 0.01), scaler, batches()[:2])
        wrappers, step = 0, scaler.step
        while step := getattr(step, "__wrapped__", None):
            wrappers += 1
        sizes.append(len(model._forward_pre_hooks) + wrappers)
        if client == 0:
            gc.collect = gc.get_objects = lambda *_: searches.append("heap") or []
    return searches, sizes


@pytest.mark.parametrize("copies", [False, True])
def test_a_new_optimizer_needs_no_search_of_the_heap_and_old_guards_do_not_pile_up(launched, copies):
    searches, sizes = launched(work_for_each_client, copies).value
    assert len(searches) <= 1  # a collection is allowed now and then, on a slow machine
    assert max(sizes[CLIENTS:]) <= max(sizes[:CLIENTS])


def with_an_optimizer_for_each_parameter(**data):
    """As Pyro does, it makes each at its first step, when the ones before it have stepped."""
    torch.manual_seed(0)
    model, optimizers = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(4))), {}
    for step in range(5):
        x = torch.full((3, 2), torch.nan if step in data.get("bad", ()) else step)
        if step not in data.get("left_out", ()):
            model(x.float()).square().mean().backward()
            for parameter in model.parameters():
                if parameter not in optimizers:
                    optimizers[parameter] = Adam([parameter])
                optimizers[parameter].step()
            model.zero_grad()
    return model.state_dict()


def test_optimizers_that_are_made_on_one_backward_share_a_guard(launched):
    outcome = launched(with_an_optimizer_for_each_parameter, bad=[2])
    assert_same(outcome.value, with_an_optimizer_for_each_parameter(left_out=[2]))
    assert (
        outcome.output.count("skipped step")
        == outcome.output.count("guarding")
        == len(outcome.incidents)
        == 1
    )


def beside_a_lasting_optimizer(**data):
    """Every step makes a second optimizer for the same parameters, as the inner loop of Reptile does."""
    model = net()
    outer = Adam(model.parameters())
    for batch in batches(**data):
        fit(model, outer, [batch])
        fit(model, SGD(model.parameters(), 0.01), [batch])
    return state(model, outer)


def test_an_optimizer_that_was_thought_replaced_is_guarded_when_it_is_used_again(launched):
    outcome = launched(beside_a_lasting_optimizer, bad=[1, 4])
    # Each of the two guards returns the buffers to its own last step, so those are finite and no more.
    for key, expected in beside_a_lasting_optimizer(left_out=[1, 4]).items():
        if "running" in key or "num_batches" in key:
            assert outcome.value[key].isfinite().all()
        else:
            assert_same({key: outcome.value[key]}, {key: expected})
    assert [incident["action"] for incident in outcome.incidents].count("skipped") == 4


def jobs_with_loaders():
    for index in 29, 11:
        x = torch.randn(48, 4, generator=torch.Generator().manual_seed(0))
        x[index, 1] = torch.nan
        model = net()
        fit(model, Adam(model.parameters()), DataLoader(TensorDataset(x, x[:, :1]), 8, shuffle=True))


def test_a_later_job_gets_its_dataset_indices_too(launched):
    assert [each["cause"]["indices"] for each in launched(jobs_with_loaders).incidents] == [[29], [11]]
