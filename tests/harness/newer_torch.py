"""Imports nanguard as it would find a torch that has renamed one of its private names.

torch needs its own names, and many belong to C types, so they cannot be deleted. The name is changed in
nanguard's source instead, on import. The names are read from that source too, so a new one is tested unasked.
"""

import ast
import re
import sys
from contextlib import contextmanager
from functools import cache
from importlib.machinery import PathFinder, SourceFileLoader
from pathlib import Path

import nanguard

FOLDERS = [Path(nanguard.__file__).parent / name for name in ("_torch", "_diagnosis/_internals")]
_NOT_TORCHS = ("__init__", "deepspeed")
_NAMESPACES = {"_C", "_nn", "_dynamo", "_ops", "eval_frame"}  # in which every name is private
_NAMING_FIELDS = {ast.Attribute: "attr", ast.FunctionDef: "name", ast.Name: "id", ast.Constant: "value"}
_PYTHONS = {"_getframe", "_fields"}


def _is_private(name):
    return name.startswith("_") and not name.startswith("__") and name.isidentifier()


def _names_in(tree):
    nodes = list(ast.walk(tree))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    own |= {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    for node in attributes:
        owner = ast.unparse(node.value)
        is_inside = re.search(r"torch\.(_C|_dynamo|_ops)\b", owner)
        if (is_inside or _is_private(node.attr)) and not (owner == "self" and node.attr in own):
            yield node.attr
    for node in nodes:
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield from filter(_is_private, node.value.split("."))


@cache
def private_names(*stems):
    """List the private names that these files of ``FOLDERS`` use, or that any of them does."""
    files = [path for folder in FOLDERS for path in folder.glob("*.py") if path.stem in stems or not stems]
    trees = [ast.parse(path.read_text()) for path in files if path.stem not in _NOT_TORCHS]
    return sorted({name for tree in trees for name in _names_in(tree)} - _NAMESPACES - _PYTHONS)


class _Renaming(SourceFileLoader):
    hidden = None

    def get_code(self, fullname):
        source = Path(self.path).read_text()
        if self.hidden not in source:
            return super().get_code(fullname)
        tree = ast.parse(source)
        for node in ast.walk(tree):
            field = _NAMING_FIELDS.get(type(node))
            if field and isinstance(text := getattr(node, field), str):
                parts = (part + "_gone" * (part == self.hidden) for part in text.split("."))
                setattr(node, field, ".".join(parts))
        return compile(tree, self.path, "exec")


class _Finder:
    def __init__(self, hidden):
        self.hidden = hidden

    def find_spec(self, name, path=None, target=None):
        if not name.startswith(("nanguard._torch.", "nanguard._diagnosis._internals.")):
            return None
        spec = PathFinder.find_spec(name, path)
        spec.loader = _Renaming(name, spec.origin)
        spec.loader.hidden = self.hidden
        return spec


def _take_nanguard_out():
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "nanguard"}


@contextmanager
def without(name):
    """Yield a fresh ``nanguard`` that does not find this name."""
    usual, finder = _take_nanguard_out(), _Finder(name)
    sys.meta_path.insert(0, finder)
    try:
        yield __import__("nanguard")
    finally:
        if recorder := sys.modules.get("nanguard._log.log"):
            recorder.finish_all()
        sys.meta_path.remove(finder)
        _take_nanguard_out()
        sys.modules.update(usual)
