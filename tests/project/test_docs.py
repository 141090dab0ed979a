"""The README, the manual and the docstrings: their examples run, and print what the pages show.

A page's ``python`` blocks make up one script. Each of its ``output`` blocks must be part of what that script
prints. There, "..." stands for any text, and a decimal number for any other.
"""

import ast
import doctest
import inspect
import logging
import pydoc
import re
import sys
from dataclasses import fields
from pathlib import Path

import pytest

import accelerate_nanguard
import lightning_nanguard
import nanguard
import nanguard.sb3
import nanguard.stats
from nanguard._log.log import finish_all
from nanguard._options import Options

from harness.in_accelerate import reset
from harness.pages import PAGES, README, ROOT, assert_shows, blocks, script_of
from harness.ranks import environment, free_port, run_together

PACKAGES = (nanguard, nanguard.stats, nanguard.sb3, lightning_nanguard, accelerate_nanguard)
PUBLIC = {f"{each.__name__}.{name}": getattr(each, name) for each in PACKAGES for name in each.__all__}
ON_TWO_RANKS = ROOT / "docs/recipes/one-bad-rank.md"


@pytest.mark.parametrize("page", [page for page in PAGES if page != ON_TWO_RANKS], ids=lambda page: page.name)
def test_the_examples_print_what_the_page_shows(page, capsys, monkeypatch):
    reset()
    monkeypatch.setattr(logging.getLogger("nanguard"), "handlers", [logging.StreamHandler(sys.stdout)])
    Path("example.py").write_text(script_of(page))
    names = {"__name__": "example"}
    exec(compile(script_of(page), str(Path("example.py").absolute()), "exec"), names)
    finish_all()
    printed = capsys.readouterr().out
    for shown in blocks(page, "output"):
        assert_shows(printed, shown)


@pytest.mark.heavy
def test_the_recipe_for_two_ranks():
    Path("example.py").write_text(script_of(ON_TWO_RANKS))
    address = ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    command = ["torchrun", "--nproc-per-node", "2", *address, "example.py"]
    (printed,) = run_together([(command, environment())])
    (shown,) = blocks(ON_TWO_RANKS, "output")
    assert_shows(printed, shown)


def test_the_readmes_links_hold():
    """``zensical build --strict`` checks those of the manual."""
    for target in re.findall(r"\]\((?!http)([^)]+)", (ROOT / "README.md").read_text()):
        name, _, anchor = target.partition("#")
        assert (ROOT / name).exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", (ROOT / name).read_text(), re.MULTILINE)
            assert anchor in ["-".join(re.findall(r"[\w-]+", heading.lower())) for heading in headings]


def test_every_page_is_in_the_sites_menu():
    """The strict build says nothing of a page that the menu lacks."""
    listed = re.findall(r"(\S+\.md)$", (ROOT / "mkdocs.yml").read_text(), re.MULTILINE)
    assert {ROOT / "docs" / name for name in listed} == set(PAGES) - {README}


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_is_in_the_reference_with_an_example_that_runs(name):
    reset()
    docstring = inspect.getdoc(PUBLIC[name])
    result = doctest.DocTestRunner().run(doctest.DocTestParser().get_doctest(docstring, {}, name, None, 0))
    assert result.attempted
    assert not result.failed
    assert f"::: {name}\n" in (ROOT / "docs/api.md").read_text()


@pytest.mark.parametrize("name", ["nanguard.protect", *(name for name in PUBLIC if "NanGuard" in name)])
def test_help_and_the_manual_explain_every_option_in_the_same_words(name):
    shown = " ".join(pydoc.render_doc(PUBLIC[name], renderer=pydoc.plaintext).replace("|", "").split())
    page = re.sub(r"\[(\w+)\]\(.*?\)", r"\1", (ROOT / "docs/options.md").read_text().replace("`", ""))
    for option in fields(Options):
        meaning, default = option.metadata["help"], repr(option.default).replace("'", '"')
        assert f"{option.name} (default {option.default!r}): {meaning}" in shown
        assert f"| {option.name} | {default} | {meaning} |" in page


def test_troubleshooting_lists_every_refusal_that_has_a_fixed_name():
    sources = [path for package in ROOT.glob("*nanguard") for path in package.rglob("*.py")]
    nodes = (node for path in sources for node in ast.walk(ast.parse(path.read_text())))
    calls = (node for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func) == "Refusal")
    refused = {call.args[0].value for call in calls if isinstance(call.args[0], ast.Constant)}
    page = (ROOT / "docs/troubleshooting.md").read_text()
    assert "LOMO" in refused
    assert {what for what in refused if f"`{what}`" not in page} == set()


def test_the_changelog_begins_with_this_version():
    assert (
        re.findall(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[0] == nanguard.__version__
    )
