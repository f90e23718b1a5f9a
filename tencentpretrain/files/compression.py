"""Compressed files, told by their first bytes."""

import bz2
import gzip
import lzma
import re
import sys
import zipfile
import zlib
from collections.abc import Callable
from typing import IO, Any

import lz4.frame

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError, zipfile.BadZipFile, RuntimeError)
"""What reading a damaged file raises. The last is from lz4, and from a zip with a password."""


def _open_zstd(raw: IO[bytes]) -> Any:
    return zstd.open(raw, options={zstd.DecompressionParameter.window_log_max: 31})  # As zstd --long=31 writes.


_OPENERS: dict[bytes, Callable[..., Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY&SY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": _open_zstd,
    rb"\x04\x22\x4d\x18": lz4.frame.open,
}


def first_bytes(file: IO[bytes]) -> bytes:
    """Return enough of a file to tell its format, and go back to its start."""
    head = file.read(512)
    file.seek(0)
    return head


def is_compressed(head: bytes) -> bool:
    """Tell whether these first bytes are those of a compressed stream."""
    return any(re.match(magic, head) for magic in _OPENERS)


def unpacked(raw: IO[bytes]) -> IO[bytes]:
    """Return what a compressed file or a zip of one file holds, and any other file as it is."""
    head = first_bytes(raw)
    for magic, opener in _OPENERS.items():
        if re.match(magic, head):
            return opener(raw)
    if head.startswith(b"PK\x03\x04") and zipfile.is_zipfile(raw):
        archive = zipfile.ZipFile(raw)
        members = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX/")]
        if len(members) == 1:
            return archive.open(members[0])
    raw.seek(0)
    return raw
