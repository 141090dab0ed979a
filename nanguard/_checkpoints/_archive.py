"""A zip archive whose entries are read where they lie."""

from __future__ import annotations

import functools
import struct
import zipfile
import zlib
from typing import IO

from nanguard._checkpoints._tensors import Region

_LOCAL_HEADER = struct.Struct("<4s22xHH")


def first_entry(head: bytes) -> str:
    """The name of an archive's first entry, which even a file that is cut short has."""
    if len(head) < _LOCAL_HEADER.size:
        return ""
    _, name_size, _ = _LOCAL_HEADER.unpack_from(head)
    return head[_LOCAL_HEADER.size :][:name_size].decode(errors="replace")


class Archive:
    def __init__(self, file: Region) -> None:
        self._file = file
        cut = ValueError("truncated or corrupt: the zip archive has no directory at its end")
        try:
            self._zip = zipfile.ZipFile(file.open())
        except zipfile.BadZipFile:
            raise cut from None
        # zipfile takes the last directory that it finds, which in a cut file may be an inner archive's.
        if min((info.header_offset for info in self._zip.infolist()), default=0) != 0:
            raise cut
        self.names = dict.fromkeys(self._zip.namelist()).keys()
        self._regions: dict[str, Region] = {}
        self._inflate = functools.lru_cache(maxsize=2)(self._zip.open)

    def entry(self, name: str) -> Region:
        if name not in self._regions:
            self._regions[name] = self._locate(name)
        return self._regions[name]

    def verified(self, name: str) -> Region:
        """An entry that says what the others are. torch can be told to omit checksums, and then writes 0."""
        region, checksum = self.entry(name), 0
        if expected := self._zip.getinfo(name).CRC:
            for chunk in region.chunks():
                checksum = zlib.crc32(chunk, checksum)
            if checksum != expected:
                raise ValueError(f"corrupt: the archive's {name} does not match its checksum")
        return region

    def _locate(self, name: str) -> Region:
        if name not in self.names:
            raise ValueError(f"corrupt: the archive has no {name}")
        info = self._zip.getinfo(name)
        if info.compress_type != zipfile.ZIP_STORED:

            def inflated() -> IO[bytes]:
                return self._inflate(name)

            return Region(inflated, 0, info.file_size)
        # Read in place: zipfile seeks by reading, and rejects the checksums that torch can be told to omit.
        header = self._file.read(info.header_offset, _LOCAL_HEADER.size)
        magic, name_size, extra_size = _LOCAL_HEADER.unpack(header)
        if magic != b"PK\x03\x04":
            raise ValueError(f"corrupt: the archive's {name} is not where its directory says")
        return self._file.part(info.header_offset + len(header) + name_size + extra_size, info.file_size)
