"""Find damage in a tensor file before its weights are used. Neither torch nor safetensors looks for any."""

import io
import struct
import zipfile
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor
from zlib_ng.zlib_ng import crc32  # Several times as fast as zlib's.

_RECORD_HEADER = struct.Struct("<4s22xHH")  # Magic, and the lengths of the name and of the padding after it.
_FOLDER_ATTRIBUTE = 0x10
_CHUNK_BYTES = 1 << 18  # It stays in the processor's cache between the read and the sum.
ZIP_MAGIC = b"PK\x03\x04"


def check_archive(path: Path) -> bool:
    """Raise BadZipFile unless each record of torch's zip matches its CRC-32. Return whether the file can be mapped."""
    with path.open("rb", buffering=0) as file, zipfile.ZipFile(file) as archive:
        records = archive.infolist()
        if any(record.external_attr & _FOLDER_ATTRIBUTE and record.file_size for record in records):
            raise zipfile.BadZipFile("a record is marked as a folder")  # torch would read stray memory in its place.
        if any(record.compress_type != zipfile.ZIP_STORED for record in records):  # Another program has packed it.
            if archive.testzip() is not None:
                raise zipfile.BadZipFile("a checksum fails")
            return False
        has_checksums = any(record.CRC for record in records)  # torch can be told to leave them all zero.
        chunk = memoryview(bytearray(_CHUNK_BYTES))
        if has_checksums and any(_checksum_of_record(file, record, chunk) != record.CRC for record in records):
            raise zipfile.BadZipFile("a checksum fails")
    return True


def checksum_of_tensors(tensors: Mapping[str, Tensor]) -> str:
    """Return a CRC-32 of the names, types, shapes and values of tensors on the host."""
    checksum = 0
    for name, tensor in sorted(tensors.items()):
        checksum = crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), checksum)
        if tensor.numel():
            checksum = crc32(tensor.detach().flatten().view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"


def _checksum_of_record(file: io.FileIO, record: zipfile.ZipInfo, chunk: memoryview) -> int:
    """Sum the bytes that torch will map: it finds them from the directory's offset and the record's own header."""
    file.seek(record.header_offset)
    magic, name_length, padding = _RECORD_HEADER.unpack(file.read(_RECORD_HEADER.size))
    if magic != ZIP_MAGIC:
        raise zipfile.BadZipFile("a record has no header")
    file.seek(name_length + padding, io.SEEK_CUR)
    checksum, left = 0, record.file_size
    while left:
        if not (count := file.readinto(chunk[:left])):
            raise zipfile.BadZipFile("a record is cut short")
        checksum, left = crc32(chunk[:count], checksum), left - count
    return checksum
