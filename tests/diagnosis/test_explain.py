"""``nanguard.explain`` finds the cause in one call, with no guard, and changes nothing."""

import doctest
import random

import pytest
import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

import nanguard

from harness import assert_same
from harness.tower import Root, Tower, guilty_line, rows

HELD = {}  # a global, through which a function reaches its model


class Owner:
    def __init__(self, model):
        self.model = model

    def loss(self, x):
        return self.model(x).mean()


def by_a_global(model):
    HELD["model"] = model
    return lambda x: HELD["model"](x).mean()


def by_its_parts(model):
    HELD["model"] = model
    return lambda x: HELD["model"].blocks[1](x * HELD["model"].weight).mean()


ROUTES = [lambda model: lambda x: model(x).mean(), lambda model: Owner(model).loss, by_a_global, by_its_parts]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("value", "phase"), [(-1, "forward"), (0, "backward")])
def test_the_module_line_and_row_are_named_however_the_model_is_reached(route, value, phase):
    function = route(Tower())
    assert nanguard.explain(function, rows()) is None
    cause = nanguard.explain(function, rows(r5=value))
    assert (cause.phase, cause.op, cause.module, cause.samples) == (phase, "sqrt", "blocks.1", (5,))
    assert cause.line == guilty_line(Root)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda h: h,
        lambda h: (torch.ones(()), {"h": h}),
        lambda h: h.sum().item(),
        lambda h: h.detach().numpy(),
    ],
)
def test_any_part_of_a_result_counts(mode, wrap):
    model = Tower()
    with mode():
        assert nanguard.explain(lambda x: wrap(model(x)), x=rows(r2=0)) is None  # backward is for scalars
        assert nanguard.explain(lambda x: wrap(model(x)), x=rows(r2=-1)).op == "sqrt"


def test_a_module_with_a_nan_input():
    cause = nanguard.explain(Tower(), rows(r3=torch.nan))
    assert (cause.phase, cause.input, cause.samples) == ("input", "batch", (3,))


def test_masked_logits_are_no_fault():
    assert nanguard.explain(lambda x: x.masked_fill(x > 1, -torch.inf), rows(r1=2)) is None


@pytest.mark.parametrize("value", [1, -1])
def test_nothing_is_changed(value):
    model = HELD["model"] = nn.Sequential(Tower(), nn.BatchNorm1d(3), nn.Dropout())
    model[0].weight.grad = torch.ones(3)

    def state():
        gradients = [parameter.grad for parameter in model.parameters()]
        kept = {**model.state_dict(), "torch": torch.get_rng_state(), "first": gradients[0]}
        return {key: each.clone() for key, each in kept.items()}, gradients[1:], random.getstate()

    before = state()
    cause = nanguard.explain(lambda x: HELD["model"](x).mean() * random.random(), rows(r4=value))
    assert (cause is None) == (value == 1)
    assert_same(state()[0], before[0])
    assert state()[1:] == before[1:]


def test_an_error_that_a_nan_led_to_is_explained_and_any_other_comes_through():
    model = Tower()
    assert nanguard.explain(lambda x: int(model(x).sum().item()), rows(r1=-1)).module == "blocks.1"
    with pytest.raises(RuntimeError, match="size mismatch"):
        nanguard.explain(lambda x: model(x) @ torch.ones(4), rows(r1=-1))
    with pytest.raises(ValueError, match="Expected parameter scale"):
        nanguard.explain(lambda x: torch.distributions.Normal(0, -model(x), validate_args=True), rows())


def test_what_cannot_be_traced_is_refused_with_the_reason():
    model = Tower()
    with pytest.raises(RuntimeError, match="runs backward itself"):
        nanguard.explain(lambda x: model(x).mean().backward(), rows())
    assert model.weight.grad is None
    with pytest.raises(TypeError, match="not Tensor"):
        nanguard.explain(model(rows()))


def test_sampling_that_dies_of_an_overflow():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=50, **sizes)).eval()
    for weight in model.model.layers[1].mlp.parameters():
        weight.data *= 2000
    prompt = {"input_ids": torch.tensor([[3, 4]]), "do_sample": True, "max_new_tokens": 2, "pad_token_id": 0}
    assert nanguard.explain(model.generate, **prompt) is None
    cause = nanguard.explain(model.half().generate, **prompt)
    assert cause.module.startswith("model.layers.1.mlp")
    assert "keep_in_float32" in cause.hint


@pytest.mark.parametrize("name", ["explain", "keep_in_float32"])
def test_the_docstrings_example_runs(name):
    (example,) = doctest.DocTestFinder().find(getattr(nanguard, name), globs={})
    result = doctest.DocTestRunner().run(example)
    assert result.attempted
    assert not result.failed
