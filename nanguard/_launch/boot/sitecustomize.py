"""Starts the launcher in every Python process of a launched run.

Python imports a module of this name as it starts. That is the only way into processes that the script starts
by itself, such as Lightning's ranks. Some of them may belong to another install, which has no nanguard.
"""

import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _run_the_one_that_this_hides() -> None:
    """Import the user's own ``sitecustomize``, if there is one."""
    this = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, this)


def _start_launcher() -> None:
    """Start it if this Python has nanguard. If it has only torch, say that it is not guarded."""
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
            _start_launcher()
