"""A torch that lacks one of the private names that nanguard uses cannot end a run through the guard.

Either the guard refuses when it is attached, or the run is guarded exactly. If anything is lost, such as a
cause, there is one warning. Both the refusal and the warning name the torch version.
"""

import logging
import logging.handlers
from contextlib import ExitStack
from functools import cache

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader

from harness import Net, assert_same, batch_for
from harness.job import state_of
from harness.newer_torch import private_names, without
from harness.ranks import FSDP2_RUNS_ON_CPU, on_ranks
from harness.sharding import shard

FAULTS = {1: "input", 3: "nan", 5: "loss", 7: "loss"}
STEPS = 9
OF_RANKS = [*private_names("distributed"), "_local_tensor", "_execution_engine", "_current_graph_task_id"]
ALWAYS_TESTED = {"_engine_run_backward", "_get_total_norm", "_foreach_norm", "_get_sequence_nr", "_version"}


def train(nanguard, watched=False, scaled=False, workers=0, clip="norm", parallel=None, **options):
    """Train with a guard, or with none and without the bad batches. Return the state and the causes."""
    rank, size = (dist.get_rank(), 2) if parallel else (0, 1)
    torch.manual_seed(0)
    model = Net(norm=not parallel)
    if parallel == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    elif parallel:
        model = shard(model, parallel, init_device_mesh("cpu", (size,)))
    optimizer = torch.optim.Adam(model.parameters(), 0.01, fused=scaled)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0, enabled=scaled)
    faults = {step: fault for step, fault in FAULTS.items() if not (scaled and fault == "nan")}
    steps = [step for step in range(STEPS) if nanguard or step not in faults]
    data = [batch_for(step, faults.get(step) if rank == size - 1 else None, rank) for step in steps]
    rows = [{key: each[row] for key, each in batch.items()} for batch in data for row in range(6)]
    loader = DataLoader(
        rows, 6, num_workers=workers, collate_fn=lambda x: torch.utils.data.default_collate(x)
    )

    def loss_of(batch):
        return model(batch | {"offset": torch.zeros(6)}) + batch["offset"].exp().sum()

    with ExitStack() as stack:
        if nanguard:
            try:
                guard = nanguard.protect(model, optimizer, scaler, **options)
            except RuntimeError as refusal:
                return refusal
            stack.callback(guard.remove)
            loss_of, loader = map(guard.watch, (loss_of, loader)) if watched else (loss_of, loader)
        for batch in loader:
            optimizer.zero_grad()
            loss = loss_of(batch)
            scaler.scale(loss if watched else loss * batch["offset"].exp().mean()).backward()
            if clip == "norm":
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            elif clip == "value":
                nn.utils.clip_grad_value_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
    incidents = guard.incidents if nanguard else []
    assert [each.step for each in incidents] == (list(faults) if nanguard else [])
    causes = [(each.ranks, each.cause and str(each.cause)) for each in incidents]
    return state_of(model, optimizer, scaler=scaler), causes


@cache
def as_usual(how):
    """Return the state of the run without a guard, and the causes that a guard finds on this torch."""
    with without("nothing") as nanguard:
        return train(None, **dict(how))[0], train(nanguard, **dict(how))[1]


def check(name, *loops):
    expected, heard = [as_usual(tuple(how.items())) for how in loops], logging.handlers.BufferingHandler(9999)
    with ExitStack() as stack:
        logging.getLogger("nanguard").addHandler(heard)
        stack.callback(logging.getLogger("nanguard").removeHandler, heard)
        nanguard = stack.enter_context(without(name))
        outcomes = [train(nanguard, **how) for how in loops]
    warnings = [each.getMessage() for each in heard.buffer if torch.__version__ in each.getMessage()]
    assert len(warnings) <= 1, warnings
    for outcome, (state, causes) in zip(outcomes, expected, strict=True):
        if isinstance(outcome, RuntimeError):
            assert f"torch {torch.__version__} lacks" in str(outcome)
        else:
            assert_same(outcome[0], state)
            assert warnings or outcome[1] == causes


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in ALWAYS_TESTED else pytest.mark.heavy)
        for name in private_names()
        if name not in private_names("distributed")
    ],
)
def test_a_missing_name_costs_only_what_it_served(name):
    workers = int(name in private_names("loaders"))
    check(
        name,
        {"watched": True, "rollback_every": 2},
        {"clip": "value"},
        {"watched": True, "scaled": True, "workers": workers, "policy": "drop"},
    )


def test_the_names_are_found_and_hiding_one_is_felt(said):
    assert ALWAYS_TESTED | {"flatten_dense_tensors", "_dataset_fetcher"} <= set(private_names())
    with without("_foreach_norm") as nanguard:
        train(nanguard)
    assert sum(f"torch {torch.__version__} lacks" in each and "_foreach_norm" in each for each in said()) == 1
    with without("_version") as nanguard:
        assert "cannot guard any step" in str(train(nanguard))


def hide_each_on_a_rank(parallel):
    for name in OF_RANKS:
        print("hiding", name)
        check(name, {"watched": True, "parallel": parallel})


@pytest.mark.heavy
@pytest.mark.parametrize("parallel", ["ddp", "fsdp2"])
def test_a_missing_name_on_two_ranks(parallel):
    if parallel == "fsdp2" and not FSDP2_RUNS_ON_CPU:
        pytest.skip("this torch cannot run FSDP2 on the CPU")
    on_ranks(hide_each_on_a_rank, parallel)
