"""Runs ``nanguard check`` in-process."""

import contextlib
import io
import json

from nanguard._cli import main


def check_text(*paths):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        status = main(["check", *map(str, paths)])
    return status, out.getvalue()


def check(*paths):
    status, out = check_text("--json", *paths)
    return status, json.loads(out)


def found(path, kind="poisoned"):
    """Name → (NaN, +Inf, -Inf), after checking that the exit status agrees."""
    status, report = check(path)
    (file,) = report["files"]
    assert file["error"] is None
    assert status == (1 if file["poisoned"] else 0)
    return {tensor["name"]: (tensor["nan"], tensor["posinf"], tensor["neginf"]) for tensor in file[kind]}
