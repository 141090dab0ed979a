import pytest
import torch
from torch import nn

from nanguard import Counts, scan, zero_nonfinite_

from harness.job import INF, NAN
from harness.loop import Loop

LAYOUTS = {
    "small": lambda dtype: torch.ones(4, 5, dtype=dtype),
    "large": lambda dtype: torch.ones(700, 500, dtype=dtype),
    "transposed": lambda dtype: torch.ones(500, 700, dtype=dtype).T,
    "gaps": lambda dtype: torch.ones(700, 1000, dtype=dtype)[:, ::2],
}


def with_gradients(**gradients):
    model = nn.ParameterDict(
        {name: torch.zeros(g.shape, dtype=g.dtype, device=g.device) for name, g in gradients.items()}
    )
    for name, gradient in gradients.items():
        model[name].grad = gradient
    return model


@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64]
)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_kind_is_counted_and_zeroed(layout, dtype, device):
    clean, bad = (LAYOUTS[layout](dtype).to(device) for _ in range(2))
    model = with_gradients(clean=clean.mul_(6e4), bad=bad, empty=torch.ones(0, 3, device=device))
    assert scan(model).finite
    for value, counts in ((NAN, Counts(nan=1)), (INF, Counts(posinf=1)), (-INF, Counts(neginf=1))):
        bad[-1, -1] = value
        report = scan(model)
        assert (report.finite, report.parameters) == (False, {"bad": counts})
    bad[0, :2] = NAN
    version = clean._version
    assert zero_nonfinite_(model.parameters()) == 3
    assert clean._version == version
    assert (bad == 0).sum() == 3
    assert scan(model).finite


def test_a_huge_finite_gradient_is_finite():
    model = with_gradients(
        huge=torch.full((70_000,), 3e38), wide=torch.full((3,), 1e300, dtype=torch.float64)
    )
    assert scan(model).finite
    assert zero_nonfinite_(model["huge"]) == 0


@pytest.mark.parametrize("size", [3, 70_000])
def test_bfloat16_sums_that_overflow_or_cancel(size):
    first, second = (torch.full((size,), 3e38, dtype=torch.bfloat16) for _ in range(2))
    model = with_gradients(first=first, second=second.neg_())
    assert scan(model).finite
    first[0], first[1], second[0] = INF, -INF, -INF
    assert scan(model).parameters == {"first": Counts(posinf=1, neginf=1), "second": Counts(neginf=1)}


def test_names_are_those_of_the_unwrapped_model():
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    model[1].weight = model[0].weight
    model(torch.tensor([NAN])).backward()
    assert list(scan(torch.compile(nn.DataParallel(model))).parameters) == ["0.weight"]
    with pytest.raises(TypeError, match=r"takes a torch\.nn\.Module, not generator"):
        scan(model.parameters())


@pytest.mark.parametrize("policy", ["skip", "zero"])
def test_sparse_gradients(policy):
    model = nn.Embedding(5, 2, sparse=True)
    optimizer = torch.optim.SparseAdam(model.parameters())
    loop = Loop(model, optimizer, lambda ids, scale: (model(ids) * scale).sum(), policy=policy)
    before = model.weight.detach().clone()
    loop.step_on(torch.tensor([1, 3]), torch.tensor([[NAN], [1.0]]))
    assert loop.guard.incidents[0].parameters == {"weight": Counts(nan=2)}
    assert loop.cause.input == "batch[1]"
    assert (model.weight != before).any(1).tolist() == [False, False, False, policy == "zero", False]


@pytest.mark.parametrize("autocast", [torch.bfloat16, torch.float16])
def test_a_whole_step_inside_autocast_with_mixed_dtypes(autocast):
    dtypes = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
    model = nn.ParameterList([torch.ones(size, dtype=dtype) for dtype in dtypes for size in (2, 70_000)])
    loop = Loop(
        model, torch.optim.SGD(model.parameters(), 0.5), lambda x: sum(p[0].float() for p in model) * x
    )
    with torch.autocast("cpu", autocast):
        for value in (1.0, NAN):
            loop.step_on(torch.tensor(value))
    assert [p[0].item() for p in model] == [0.5] * 8
    assert loop.cause.input == "batch"


def test_complex_parameters_are_guarded():
    model = nn.Linear(2, 2, dtype=torch.complex64)
    loop = Loop(model, loss=lambda x: model(x).abs().mean())
    before = model.weight.detach().clone()
    loop.step_on(torch.tensor([[1j, NAN]]))
    assert torch.equal(model.weight, before)
    loop.step_on(torch.tensor([[1j, 1]]))
    assert not torch.equal(model.weight, before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_norm_can_overflow_though_no_gradients_own_does(dtype):
    model = nn.ParameterList([torch.ones(70_000, dtype=dtype) for _ in range(4)])
    loop = Loop(
        model, torch.optim.SGD(model.parameters(), 0), lambda scale: sum(p.sum() for p in model) * scale
    )
    loop.step_on(3e16)
    assert not loop.guard.step_was_skipped
    loop.step_on(4e16)
    assert loop.guard.incidents[0].reasons == ("grad_norm",)


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_gradients_on_several_devices():
    model = nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 2).cuda()])
    loop = Loop(model, loss=lambda x: model[1](model[0](x).cuda()).sum())
    loop.step_on(torch.ones(2, 2))
    loop.step_on(torch.full((2, 2), NAN))
    assert list(loop.guard.incidents[0].parameters) == ["0.weight", "1.weight"]
