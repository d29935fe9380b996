"""Writing what every GGUF file has, whatever it holds: keys, a list of tensors, and their bytes.

A `writer` is the library's. It writes only the header, since it would need each tensor whole, and
a stack of experts may take gigabytes.
"""

import os
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from jaxoff.core import disk
from jaxoff.core.filemap import pieces
from jaxoff.core.gguf_package import import_gguf
from jaxoff.formats.gguf.header import ALIGNMENT, FLOAT_TYPES
from jaxoff.formats.tensor_files import LazyTensor
from jaxoff.models.gguf.metadata import Entries

TYPE_NAMES = {dtype: name for name, dtype in FLOAT_TYPES.items()}
Entry = tuple[str, str, LazyTensor]  # a tensor's name, type and values


def add_entries(writer: Any, architecture_name: str, entries: Entries) -> None:
    adders = {
        bool: writer.add_bool,
        int: writer.add_uint32,
        float: writer.add_float32,
        str: writer.add_string,
    }
    for key, value in entries.items():
        adders.get(type(value), writer.add_array)(f"{architecture_name}.{key}", value)


def add_file_type(writer: Any, file_type: str) -> None:
    gguf = import_gguf()
    name = "ALL_F32" if file_type == "F32" else f"MOSTLY_{file_type}"
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_file_type(gguf.LlamaFileType[name])


def write_whole(path: Path, writer: Any, tensors: list[Entry]) -> None:
    """`writer` has all the keys for the file at `path`."""
    write_header(writer, tensors)
    with disk.reopen_work(path) as file:
        append_tensors(file, tensors)


def write_header(writer: Any, tensors: list[Entry]) -> int:
    """Returns where its keys end."""
    types = import_gguf().GGMLQuantizationType
    for name, kind, tensor in tensors:
        writer.add_tensor_info(name, tensor.shape, tensor.dtype, tensor.nbytes, types[kind])
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        end_of_keys = int(writer.fout[0].tell())
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    return end_of_keys


def append_tensors(file: BinaryIO, tensors: list[Entry]) -> list[range]:
    """Returns the places of their bytes in the file."""
    file.seek(0, os.SEEK_END)
    extents = [_append_tensor(file, tensor) for _, _, tensor in tensors]
    file.write(bytes(-file.tell() % ALIGNMENT))
    return extents


def _append_tensor(file: BinaryIO, tensor: LazyTensor) -> range:
    file.write(bytes(-file.tell() % ALIGNMENT))
    start = file.tell()
    for part in tensor.parts or [tensor]:
        for piece in pieces(part.make()):
            file.write(piece.view(np.uint8).data)
    return range(start, file.tell())


def key_bytes(writer: Any) -> int:
    """A bound on the header without its list of tensors."""
    # The file starts with its magic, its version and two counts. One value takes eight bytes.
    total = 24 + 4 + ALIGNMENT
    for key, entry in writer.kv_data[0].items():
        total += _encoded_bytes(key) + 4 + _encoded_bytes(entry.value)
    return total


def listing_bytes(name: str) -> int:
    """After its name a tensor has a rank, up to three sizes, a type and an offset. It is padded."""
    return _encoded_bytes(name) + 4 + 3 * 8 + 4 + 8 + ALIGNMENT


def _encoded_bytes(value: Any) -> int:
    """With four bytes for each number."""
    if isinstance(value, str):
        return 8 + len(value.encode())
    if isinstance(value, bytes):
        return 12 + len(value)
    return 12 + sum(map(_encoded_bytes, value)) if isinstance(value, list) else 4
