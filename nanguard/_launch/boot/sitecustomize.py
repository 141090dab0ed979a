"""Python runs this as it starts, in every process of a launched run. Some may belong to another install."""

import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _run_the_one_that_this_hides() -> None:
    this = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, this)


def _guard() -> None:
    checkout = os.path.normpath(os.path.join(_HERE, "..", "..", ".."))
    if not importlib.util.find_spec("nanguard") and os.environ["NANGUARD_RUN_PREFIX"] == sys.prefix:
        sys.path.append(checkout)  # the launcher was started from there
    if importlib.util.find_spec("nanguard") and importlib.util.find_spec("nanguard._launch"):
        importlib.import_module("nanguard._launch.process").begin()
    elif importlib.util.find_spec("torch"):
        sys.stderr.write("nanguard: " + sys.executable + " is not guarded. Install this nanguard for it\n")


if __name__ == "sitecustomize":
    sys.path[:] = [each for each in sys.path if os.path.abspath(each) != _HERE]
    try:
        _run_the_one_that_this_hides()
    finally:
        if "NANGUARD_RUN" in os.environ:
            _guard()
