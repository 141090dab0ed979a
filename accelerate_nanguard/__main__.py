"""``accelerate launch -m accelerate_nanguard train.py``: guards a script with no edit to it."""

from __future__ import annotations

import functools
import logging
import os
import sys
from types import ModuleType
from typing import Any

from accelerate import Accelerator

from accelerate_nanguard._flags import make_parser
from accelerate_nanguard._plugin import attach_for_launcher
from nanguard._adapter import Attachment, Options, finish_all


def _guard_every_accelerator(options: dict[str, Any]) -> None:
    initialise = Accelerator.__init__

    @functools.wraps(initialise)
    def initialise_and_attach(accelerator: Any, *args: Any, **kwargs: Any) -> None:
        initialise(accelerator, *args, **kwargs)
        attach_for_launcher(accelerator, options)

    Accelerator.__init__ = initialise_and_attach


def _run_as_main(script: str, arguments: list[str]) -> None:
    """Not runpy, which takes ``__main__`` away again before exit handlers and pickling need it."""
    path = os.path.abspath(script)
    module = ModuleType("__main__")
    module.__file__ = path
    sys.modules["accelerate_nanguard.__main__"], sys.modules["__main__"] = sys.modules["__main__"], module
    sys.argv = [script, *arguments]
    sys.path[0] = os.path.dirname(os.path.realpath(path))
    with open(path, "rb") as file:
        code = compile(file.read(), path, "exec", dont_inherit=True)
    exec(code, vars(module))


def main() -> None:
    parser = make_parser()
    options = vars(parser.parse_args())
    script, arguments = options.pop("script"), options.pop("arguments")
    try:
        Options.parse(options)
    except ValueError as error:
        parser.error(str(error))
    if not os.path.isfile(script):
        parser.error(f"the script {script} does not exist")
    _guard_every_accelerator(options)
    try:
        _run_as_main(script, arguments)
    finally:
        finish_all()
        if not Attachment.made and os.environ.get("RANK", "0") == "0":
            logging.getLogger("nanguard").warning(
                "nanguard: no optimizer was guarded. %s passed none to Accelerator.prepare in this process.",
                script,
            )


if __name__ == "__main__":
    main()
