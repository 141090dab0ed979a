"""Unpickles a file without running any of its code.

``torch.load`` cannot do this job. It needs torch, reads tensors into memory, and either runs the file's code
or, with ``weights_only``, refuses every class that it does not know. Here no name in the file is ever
imported. Each becomes an empty ``Stub`` class, whose instances only record what the pickle asked of them.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

from nanguard._checkpoints._tensors import Region

LARGEST_PICKLE = 32 << 20  # Without its long strings. In memory, a value takes ten times its bytes or more.
_LONG = 1 << 12  # Strings of this many bytes stay in the file: they are the data of numpy arrays.


class Stub:
    """Stands in for the object that ``module.name(*args)`` would have made, and records its contents."""

    module: ClassVar[str] = ""
    name: ClassVar[str] = ""

    args: tuple[Any, ...]  # What it was called with.
    state: Any  # What its `__setstate__` was given, which is usually its attributes.
    pairs: list[tuple[Any, Any]]  # The items set on it, as on a dict, and its keyword arguments.
    elements: list[Any]  # The items added to it, as to a list or a set.

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Stub:
        # A class that the pickle computes, as it does a nested one with getattr, is itself a stub's instance.
        stub = object.__new__(cls if isinstance(cls, type) else Stub)
        stub.args, stub.state, stub.pairs, stub.elements = args, None, list(kwargs.items()), []
        return stub

    def __call__(self, *args: Any) -> Stub:
        return Stub(self, *args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.pairs.append((key, value))

    def append(self, element: Any) -> None:
        self.elements.append(element)

    def extend(self, elements: Iterable[Any]) -> None:
        self.elements.extend(elements)

    add = append


@dataclass(frozen=True)
class Blob:
    """A long string or bytes object, left in the file."""

    region: Region
    is_text: bool  # Whether it is a string, in UTF-8.


class _Reader:
    """A file object that ends where its region does, whatever length a damaged pickle asks for."""

    def __init__(self, region: Region) -> None:
        self._region = region
        self._stream = region.stream()
        self._stream.seek(region.start)
        self.position = 0
        self._skipped = 0

    def read(self, size: int, /) -> bytes:
        self._advance(size)
        return self._stream.read(size)

    def readline(self) -> bytes:
        line = self._stream.readline(_LONG)
        self._advance(len(line))
        if not line.endswith(b"\n"):
            raise ValueError("truncated or corrupt: a name in the pickle has no end")
        return line

    def skip(self, size: int) -> Region:
        self._skipped += size
        self._advance(size)
        self._stream.seek(self._region.start + self.position)
        return self._region.part(self.position - size, size)

    def rest(self) -> Region:
        return self._region.part(self.position, self._region.size - self.position)

    def _advance(self, size: int) -> None:
        if size < 0 or self.position + size > self._region.size:
            raise ValueError("truncated: the pickle ends early")
        self.position += size
        if self.position - self._skipped > LARGEST_PICKLE:
            raise ValueError(
                f"too many plain Python values: the limit is {LARGEST_PICKLE >> 20} MiB, not counting "
                "tensors and large arrays; the file may be fine, so load it and call isfinite"
            )


def _string_loader(length_bytes: int, *, is_text: bool) -> Callable[[Any], None]:
    """Return an opcode's handler that reads a short string, and leaves a long one in the file."""

    def load(unpickler: Any) -> None:
        reader = unpickler.reader
        size = int.from_bytes(reader.read(length_bytes), "little")
        if size >= _LONG:
            unpickler.append(Blob(reader.skip(size), is_text))
        else:
            data = reader.read(size)
            unpickler.append(data.decode("utf-8", "surrogatepass") if is_text else data)

    return load


def _ignore_frame(unpickler: Any) -> None:
    unpickler.reader.read(8)  # Frames only group reads. Without them the reader's position stays true.


class InertUnpickler(pickle._Unpickler):
    """An unpickler that makes a ``Stub`` of every object.

    It extends the pure-Python unpickler, because the C one cannot leave a string in the file.
    """

    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = {
        **pickle._Unpickler.dispatch,
        pickle.FRAME[0]: _ignore_frame,
        pickle.BINUNICODE[0]: _string_loader(4, is_text=True),
        pickle.BINUNICODE8[0]: _string_loader(8, is_text=True),
        pickle.BINBYTES[0]: _string_loader(4, is_text=False),
        pickle.BINBYTES8[0]: _string_loader(8, is_text=False),
        pickle.BYTEARRAY8[0]: _string_loader(8, is_text=False),
    }

    memo: dict[int, Any]

    def __init__(self, region: Region) -> None:
        self.reader = _Reader(region)
        super().__init__(self.reader, encoding="latin-1")  # The encoding is for files from Python 2.
        self._classes: dict[tuple[str, str], type[Stub]] = {}

    def unpickle(self, persistent_load: Callable[[Any], Any] | None = None) -> tuple[Any, Region]:
        """Read the pickle at the start of the region, and return it with the rest of the region."""
        if persistent_load is not None:
            self.persistent_load = persistent_load  # type: ignore[method-assign, assignment]
        try:
            return self.load(), self.reader.rest()
        except (pickle.UnpicklingError, LookupError, TypeError, AttributeError, UnicodeError) as error:
            raise ValueError(f"corrupt: the pickle is invalid near byte {self.reader.position:,}") from error
        except ValueError as error:
            raise ValueError(f"{error} (near byte {self.reader.position:,} of the pickle)") from error
        finally:
            self.memo.clear()  # The unpickler is in a reference cycle, so it is not freed at once.

    def find_class(self, module: str, name: str) -> type[Stub]:
        if (module, name) not in self._classes:
            self._classes[module, name] = type("Stub", (Stub,), {"module": module, "name": name})
        return self._classes[module, name]

    def get_extension(self, code: int) -> None:
        # The inherited one would hand out real objects from copyreg's process-wide cache.
        self.append(self.find_class("copyreg", f"extension {code}"))  # type: ignore[attr-defined]
