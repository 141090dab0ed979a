"""``%load_ext nanguard`` in a real kernel."""

import nbformat
import pytest
from nbclient import NotebookClient
from traitlets.config import Config

from harness.launched import incidents_in
from harness.ranks import environment

pytestmark = pytest.mark.heavy


def text_of(output):
    return f"ERROR {output.ename}: {output.evalue}\n" if "ename" in output else output.get("text", "")


def execute(cells):
    """Run the cells in one kernel, and return all that each has shown, by name."""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(each) for each in cells.values()])
    on_local_sockets = Config({"KernelManager": {"transport": "ipc"}})
    NotebookClient(notebook, allow_errors=True, config=on_local_sockets).execute(env=environment())
    return {
        name: "".join(map(text_of, cell.outputs)) for name, cell in zip(cells, notebook.cells, strict=True)
    }


CELLS = {
    "before": """
import torch
from safetensors.torch import save_file
from harness import assert_same
from harness.unedited import batches, fit, net, plain
def patched():
    module, optimizer = torch.nn.Module, torch.optim.Optimizer
    return module.__setstate__, module.__call__, optimizer.__init__, torch.save, torch.autograd.backward
as_imported, oracle = patched(), plain(left_out=[0, 4])
dead, model = net(), net()
of_dead, optimizer = torch.optim.AdamW(dead.parameters()), torch.optim.AdamW(model.parameters())
assert not fit(dead, of_dead, batches(bad=[0]))["/0/0.weight"].isfinite().any()
""",
    "load": "%load_ext nanguard",
    "made before": "assert_same(fit(model, optimizer, batches(bad=[0, 4])), oracle)",
    "made after": "assert_same(plain(bad=[0, 4]), oracle)",
    "dies": """
for x, y in batches(bad=[2]):
    optimizer.zero_grad()
    torch.distributions.Normal(model(x), 1.0).log_prob(y).mean().backward()
    optimizer.step()
""",
    "goes on": "assert fit(model, optimizer, batches())['/0/1.running_mean'].isfinite().all()",
    "other error": "1 / 0",
    "bad flag": "%nanguard --patience 0",
    "help": "%nanguard --help",
    "flags": "%nanguard --policy raise",
    "raises": "fit(model, optimizer, batches(bad=[1]));",
    "saves": "save_file(dead.state_dict(), 'dead.safetensors')",
    "unload": """
%unload_ext nanguard
assert patched() == as_imported
assert not model._forward_pre_hooks and "step" not in vars(optimizer) and "step" not in vars(of_dead)
assert not fit(model, optimizer, batches(bad=[1]))["/0/0.weight"].isfinite().any()
""",
}


def test_the_life_of_a_notebook():
    shown = execute(CELLS)
    for name in "before", "load", "goes on", "flags", "unload":
        assert shown[name] == "", name
    for name in "made before", "made after":
        assert "ERROR" not in shown[name], shown[name]
        assert "2 of 6 steps were bad" in shown[name]
    assert "ERROR ValueError: Expected parameter loc" in shown["dies"]
    assert "row 3 of the batch" in shown["dies"]
    assert shown["other error"] == "ERROR ZeroDivisionError: division by zero\n"
    assert "%nanguard: patience must be a positive integer" in shown["bad flag"]
    assert "the weights being saved to dead.safetensors are not finite: 0.weight" in shown["saves"]
    assert "--skip-spikes" in shown["help"]
    assert "ERROR NonFiniteError" in shown["raises"]
    assert [(each["step"], each["cause"]["samples"]) for each in incidents_in()] == [
        (step, [3]) for step in (0, 4, 0, 4, 8, 1)
    ]


FRAMEWORK_CELLS = {
    "load first": "%load_ext nanguard\nimport sys\nassert 'torch' not in sys.modules",
    "lightning": """
from harness import assert_same
from harness.unedited import batches, fit, net
from launcher.test_frameworks import in_lightning
assert_same(in_lightning(bad=[2]), in_lightning(left_out=[2]))
""",
    "prepare unguarded": """
%unload_ext nanguard
import accelerate, torch
accelerator, model = accelerate.Accelerator(cpu=True), net()
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
""",
    "accelerate": """
%load_ext nanguard
assert fit(model, optimizer, batches(bad=[3]))["/0/0.weight"].isfinite().all()
""",
    "unload": """
%unload_ext nanguard
assert not fit(model, optimizer, batches(bad=[3]))["/0/0.weight"].isfinite().any()
""",
}


def test_frameworks_in_a_notebook():
    shown = execute(FRAMEWORK_CELLS)
    assert not [text for text in shown.values() if "ERROR" in text]
    assert "guarding AdamW on Module (Lightning)" in shown["lightning"]
    assert "guarding AdamW on Sequential (Accelerate)" in shown["accelerate"]
    assert [each["step"] for each in incidents_in()] == [2, 3]
