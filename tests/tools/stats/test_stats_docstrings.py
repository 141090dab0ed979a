"""The examples in the public docstrings run, and print what they show."""

import doctest

import pytest

import nanguard.stats


@pytest.mark.parametrize("name", nanguard.stats.__all__)
def test_the_example_runs(name):
    docstring = getattr(nanguard.stats, name).__doc__
    result = doctest.DocTestRunner().run(doctest.DocTestParser().get_doctest(docstring, {}, name, None, 0))
    assert result.attempted
    assert not result.failed
